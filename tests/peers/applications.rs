//! Real applications behind evenkeel, each from its usual nginx.conf and from TOML: DokuWiki on
//! php-fpm, a Python application on uwsgi and on gunicorn, and git through fcgiwrap.

use std::{fs, net::SocketAddr, path::Path};

use crate::kit::*;

/// The parameters that the stock `fastcgi_params` and `uwsgi_params` pass, and these tests need.
const PARAMS: [(&str, &str); 10] = [
    ("QUERY_STRING", "$query_string"),
    ("REQUEST_METHOD", "$request_method"),
    ("CONTENT_TYPE", "$content_type"),
    ("CONTENT_LENGTH", "$content_length"),
    ("REQUEST_URI", "$request_uri"),
    ("DOCUMENT_ROOT", "$document_root"),
    ("SERVER_PROTOCOL", "$server_protocol"),
    ("REMOTE_ADDR", "$remote_addr"),
    ("SERVER_PORT", "$server_port"),
    ("SERVER_NAME", "$server_name"),
];

fn params(module: &str) -> String {
    PARAMS.map(|(name, value)| format!("{module}_param {name} {value};")).concat()
}

/// Runs `test` against the inside of an nginx `server`, and then against the keys of a listener.
fn with_both_configs(server: &str, toml: &str, test: impl Fn(SocketAddr)) {
    let (front, temporary) = (free_address(), tempfile::tempdir().unwrap());
    let balancer = Launch::new().start_nginx_conf(&format!(
        "http {{ access_log off; client_body_temp_path {}; server {{ listen {front}; {server} }} }}",
        temporary.path().display()
    ));
    test(front);
    drop(balancer);

    let front = free_address();
    let _balancer = Balancer::start(&format!("{}{toml}", pooled_listener("http", front)));
    test(front);
}

fn curl(arguments: &[&str]) -> String {
    Process::run(tool("curl").args(["-sS", "--fail", "--noproxy", "*"]).args(arguments)).output()
}

/// Starts php-fpm, set up so that DokuWiki keeps its pages in `wiki`, and dials no other host.
fn php_fpm(wiki: &Path) -> Server {
    let directories = "pages attic media media_attic meta media_meta cache index locks tmp log";
    for name in directories.split(' ') {
        fs::create_dir(wiki.join(name)).unwrap();
    }
    let wiki = wiki.display();
    let settings = format!(
        "<?php $conf['savedir'] = '{wiki}'; $conf['userewrite'] = 2; \
         $conf['updatecheck'] = 0; $conf['dnslookups'] = 0;"
    );
    fs::write(format!("{wiki}/local.php"), settings).unwrap();
    fs::write(format!("{wiki}/prepend.php"), format!("<?php define('DOKU_CONF', '{wiki}/');"))
        .unwrap();
    Server::php_fpm(&format!(
        "pm.max_children = 2\nphp_admin_value[auto_prepend_file] = {wiki}/prepend.php"
    ))
}

#[test]
fn dokuwiki_on_php_fpm_saves_a_page_and_shows_it() {
    let wiki = tempfile::tempdir().unwrap();
    let php = php_fpm(wiki.path());
    let server = format!(
        r"root /usr/share/dokuwiki; index index.php;
        location / {{ try_files $uri $uri/ =404; }}
        location ~ \.php(/|$) {{
            fastcgi_split_path_info ^(.+?\.php)(/.*)$;
            set $path_info $fastcgi_path_info;
            try_files $fastcgi_script_name =404;
            {}
            fastcgi_param SCRIPT_NAME $fastcgi_script_name;
            fastcgi_param SCRIPT_FILENAME $document_root$fastcgi_script_name;
            fastcgi_param PATH_INFO $path_info;
            fastcgi_pass {}; }}",
        params("fastcgi"),
        php.address
    );
    let toml = format!("php = '/usr/share/dokuwiki'\n{}protocol = 'fastcgi'", pool(&[php.address]));
    with_both_configs(&server, &toml, |front| {
        assert_eq!(get(front, "/").status(), 302);
        let page = format!("http://{front}/doku.php/page{}", front.port());
        curl(&["-F", "do=save", "-F", "wikitext=Some **bold** words", &page]);
        assert!(curl(&[&page]).contains("Some <strong>bold</strong> words"));
        let image = fs::read("/usr/share/dokuwiki/lib/images/error.png").unwrap();
        assert_eq!(get(front, "/lib/images/error.png").body, image);
        assert_eq!(get(front, "/lib/images/error.png/x.php").status(), 404);
    });
}

const WSGI_APPLICATION: &[u8] = br#"
def application(environ, start_response):
    body = environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
    start_response("200 OK", [("Content-Type", "text/plain")])
    yield "{REQUEST_METHOD} {PATH_INFO} {QUERY_STRING} ".format(**environ).encode()
    yield body
"#;

fn assert_wsgi_echoes(front: SocketAddr) {
    assert_eq!(get(front, "/a%20b?x=1").text(), "GET /a b x=1 ");
    let body = "0123456789".repeat(10_000);
    let echo = curl(&["--data-binary", &body, &format!("http://{front}/form")]);
    assert!(echo == format!("POST /form  {body}"));
}

#[test]
fn a_python_application_is_served_through_uwsgi() {
    let address = free_address();
    let mut uwsgi = tool("uwsgi_python3");
    uwsgi.args(["--wsgi-file", "app.py", "--socket", &address.to_string()]);
    let _uwsgi = Server::spawn(&mut uwsgi, address, &[("app.py", WSGI_APPLICATION)]).accepting();
    let server = format!(
        "location / {{ {} uwsgi_param PATH_INFO $document_uri; uwsgi_pass {address}; }}",
        params("uwsgi")
    );
    with_both_configs(&server, &(pool(&[address]) + "protocol = 'uwsgi'"), assert_wsgi_echoes);
}

#[test]
fn a_python_application_is_served_through_gunicorn() {
    let address = free_address();
    let mut gunicorn = tool("gunicorn");
    gunicorn.args(["--bind", &address.to_string(), "app"]);
    let _gunicorn =
        Server::spawn(&mut gunicorn, address, &[("app.py", WSGI_APPLICATION)]).accepting();
    let server = format!(
        "location / {{ try_files $uri @app; }}
        location @app {{ proxy_set_header Host $http_host; proxy_redirect off; proxy_pass http://{address}; }}"
    );
    with_both_configs(&server, &pool(&[address]), assert_wsgi_echoes);
}

fn git(directory: &Path, arguments: &str) -> String {
    let mut git = tool("git");
    git.args(["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "http.proxy="]);
    Process::run(git.args(arguments.split(' ')).current_dir(directory)).output()
}

#[test]
fn git_pushes_and_clones_through_fcgiwrap() {
    let (address, repositories) = (free_address(), tempfile::tempdir().unwrap());
    let mut fcgiwrap = tool("fcgiwrap");
    fcgiwrap.args(["-s", &format!("tcp:{address}")]);
    let _fcgiwrap = Server::spawn(&mut fcgiwrap, address, &[]).accepting();
    let backend = format!("{}/git-http-backend", git(repositories.path(), "--exec-path").trim());
    let root = repositories.path().display();
    let server = format!(
        "client_max_body_size 0; location / {{ {}
            fastcgi_param SCRIPT_FILENAME {backend};
            fastcgi_param GIT_HTTP_EXPORT_ALL '';
            fastcgi_param GIT_PROJECT_ROOT {root};
            fastcgi_param PATH_INFO $uri;
            fastcgi_pass {address}; }}",
        params("fastcgi")
    );
    let toml = format!(
        "cgi.params = {{ SCRIPT_FILENAME = '{backend}', GIT_HTTP_EXPORT_ALL = '1', GIT_PROJECT_ROOT = '{root}' }}\n\
         {}protocol = 'fastcgi'",
        pool(&[address])
    );
    with_both_configs(&server, &toml, |front| {
        let name = format!("{}.git", front.port());
        git(repositories.path(), &format!("init --bare --initial-branch=main {name}"));
        git(&repositories.path().join(&name), "config http.receivepack true");
        let work = tempfile::tempdir().unwrap();
        // git sends a push of over 1 MiB in chunks.
        fs::write(work.path().join("large"), noise(3 << 20)).unwrap();
        git(work.path(), "init --initial-branch=main");
        git(work.path(), "add large");
        git(work.path(), "commit --message first");
        git(work.path(), &format!("-c pack.compression=0 push http://{front}/{name} main"));
        git(work.path(), &format!("clone http://{front}/{name} copy"));
        assert!(fs::read(work.path().join("copy/large")).unwrap() == noise(3 << 20));
    });
}
