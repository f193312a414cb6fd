//! The binary when it is called as `nginx`.

use std::{fs, net::SocketAddr, os::unix::process::CommandExt, path::PathBuf, process::Command};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use crate::kit::*;

/// A prefix with an nginx.conf in it.
struct Home {
    directory: TempDir,
    front: SocketAddr,
}

impl Home {
    fn new(inside: &str) -> Self {
        let home = Self { directory: tempfile::tempdir().unwrap(), front: free_address() };
        home.write(inside);
        home
    }

    fn write(&self, inside: &str) {
        let config =
            format!("pid run.pid;\nhttp {{ server {{ listen {};\n{inside} }} }}", self.front);
        fs::write(self.path("nginx.conf"), config).unwrap();
    }

    fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    fn nginx(&self, flags: &[&str]) -> Command {
        let mut command = evenkeel();
        command.arg0("/usr/sbin/nginx").env("NGINX_ENVSUBST_TEMPLATE_DIR", self.path("templates"));
        command.arg("-p").arg(self.directory.path()).args(["-c", "nginx.conf"]).args(flags);
        command
    }

    fn run(&self, flags: &[&str]) -> Finished {
        Process::run(&mut self.nginx(flags))
    }

    fn serve(&self, command: &mut Command) -> Process {
        let mut process = Process::spawn(command.args(["-g", "daemon off;"]));
        until("it has written its pid", || {
            assert!(process.is_running(), "{}", process.stderr());
            self.pid() == Some(process.id())
        });
        process
    }

    fn pid(&self) -> Option<u32> {
        fs::read_to_string(self.path("run.pid")).ok()?.trim().parse().ok()
    }
}

/// Ends a daemon that a failed test has left.
impl Drop for Home {
    fn drop(&mut self) {
        if let Some(pid) =
            self.pid().filter(|_| std::thread::panicking() && !is_refused(self.front))
        {
            let _ = kill_process(Pid::from_raw(pid.cast_signed()).unwrap(), Signal::KILL);
        }
    }
}

#[test]
fn the_version_says_what_it_is_and_which_modules_it_lacks() {
    let home = Home::new("");
    assert_eq!(
        home.run(&["-v"]).stderr,
        format!("nginx version: nginx/1.31.0 (evenkeel {})\n", env!("CARGO_PKG_VERSION"))
    );
    let said = home.run(&["-V"]).stderr;
    assert!(
        said.contains("--with-stream ") && said.contains("--without-http_userid_module"),
        "{said}"
    );
    assert_eq!(home.run(&["-x"]).status.code(), Some(1));
}

#[test]
fn a_test_speaks_as_scripts_expect_and_a_dump_has_every_file() {
    let home = Home::new("include part;");
    fs::write(home.path("part"), "return 204;").unwrap();
    let file = home.path("nginx.conf").display().to_string();
    assert_eq!(
        home.run(&["-t"]).stderr,
        format!(
            "nginx: the configuration file {file} syntax is ok\nnginx: configuration file {file} test is successful\n"
        )
    );
    assert_eq!(home.run(&["-tq"]).stderr, "");
    assert!(home.run(&["-T"]).output().ends_with("/part:\nreturn 204;\n"));
    home.write("bogus;");
    for flags in [&["-t"][..], &[]] {
        let finished = home.run(flags);
        assert_eq!(finished.status.code(), Some(1));
        assert!(
            finished.stderr.starts_with("nginx: [emerg] unknown directive \"bogus\"")
                && finished.stderr.contains(&format!(" in {file}:3\n")),
            "{}",
            finished.stderr
        );
    }
}

#[test]
fn a_daemon_serves_when_the_command_returns_and_is_found_by_its_pid_file() {
    let home = Home::new("return 200 one;");
    home.run(&["-e", "error.log", "-g", "error_log error.log info;"]).output();
    assert_eq!(get(home.front, "/").text(), "one");
    let second = home.run(&[]);
    assert!(
        second.status.code() == Some(1)
            && second.stderr.contains("[emerg]")
            && second.stderr.contains("nginx.conf:2"),
        "{}",
        second.stderr
    );

    fs::rename(home.path("error.log"), home.path("error.log.1")).unwrap();
    home.run(&["-s", "reopen"]).output();
    until("the log is opened anew", || home.path("error.log").exists());
    home.run(&["-s", "reload"]).output();
    until("the reload is logged", || {
        fs::read_to_string(home.path("error.log")).unwrap().contains("already running")
    });
    home.run(&["-s", "quit"]).output();
    until("it has ended", || home.pid().is_none());
    assert!(home.run(&["-s", "stop"]).stderr.contains("run.pid"));
}

#[test]
fn quit_waits_for_a_request_and_term_does_not() {
    for (signal, is_answered) in [(Signal::QUIT, true), (Signal::TERM, false), (Signal::INT, false)]
    {
        let (upstream, release) = HttpUpstream::gated(response(200, ""));
        let home = Home::new(&format!("location / {{ proxy_pass http://{}; }}", upstream.address));
        let (mut process, mut client) =
            (home.serve(&mut home.nginx(&[])), HttpClient::connect(home.front));
        client.write("GET / HTTP/1.1\r\nHost: a\r\n\r\n");
        until("the request is under way", || upstream.requests() == 1);
        process.signal(signal);
        until("it takes no more", || is_refused(home.front));
        if is_answered {
            process.signal(signal);
            drop(release);
        }
        assert_eq!(client.rest().unwrap_or_default().starts_with("HTTP/1.1 200"), is_answered);
        assert!(process.finish().status.success());
    }
}

#[test]
fn templates_get_the_variables_that_are_defined_and_pass_the_filter() {
    let (home, stream) = (Home::new("include conf.d/*.conf;"), free_address());
    fs::create_dir(home.path("templates")).unwrap();
    fs::write(home.path("templates/a.conf.template"), "return 200 '${APP_WORD} $host';").unwrap();
    fs::write(
        home.path("templates/b.conf.stream-template"),
        "server { listen $APP_AT; return '$APP_WORD\\n'; }",
    )
    .unwrap();
    let mut command = home.nginx(&[]);
    command
        .env("NGINX_ENVSUBST_OUTPUT_DIR", home.path("conf.d"))
        .env("NGINX_ENVSUBST_STREAM_OUTPUT_DIR", home.path("stream.d"));
    command.envs([
        ("NGINX_ENVSUBST_FILTER", "^APP_"),
        ("APP_WORD", "hi"),
        ("APP_AT", &stream.to_string()),
        ("host", "wrong"),
    ]);
    let mut test = home.nginx(&["-t"]);
    assert!(
        !Process::run(
            test.env("NGINX_ENVSUBST_OUTPUT_DIR", home.path("conf.d"))
                .env("NGINX_ENVSUBST_STREAM_OUTPUT_DIR", home.path("stream.d"))
        )
        .status
        .success()
    );
    assert!(!home.path("conf.d/a.conf").exists());
    let _process = home.serve(&mut command);
    assert_eq!([ask(home.front, "GET /", "Host: a\r\n").text(), greeting(stream)], ["hi a", "hi"]);
}

#[test]
fn a_start_overwrites_the_result_of_a_template_unless_templates_are_off() {
    for (mode, expected) in [(None, "template"), (Some("off"), "edited")] {
        let home = Home::new("include a.conf;");
        fs::create_dir(home.path("templates")).unwrap();
        fs::write(home.path("templates/a.conf.template"), "return 200 template;").unwrap();
        fs::write(home.path("a.conf"), "return 200 edited;").unwrap();
        let mut command = home.nginx(&[]);
        command.env("NGINX_ENVSUBST_OUTPUT_DIR", home.directory.path());
        command.envs(mode.map(|mode| ("EVENKEEL_TEMPLATES", mode)));
        let _process = home.serve(&mut command);
        assert_eq!(get(home.front, "/").text(), expected);
    }
}

#[test]
fn a_reload_reopens_the_access_log_and_the_error_log_even_if_it_is_rejected() {
    let home = Home::new("access_log access.log; return 204;");
    let logs = ["access.log", "error.log"].map(|name| home.path(name));
    let process = home.serve(home.nginx(&["-e"]).arg(&logs[1]));
    for is_valid in [true, false] {
        if !is_valid {
            home.write("bogus;");
        }
        for log in &logs {
            fs::rename(log, log.with_extension("old")).unwrap();
        }
        process.signal(Signal::HUP);
        until("there are new files", || logs.iter().all(|log| log.exists()));
        get(home.front, "/");
        until("the line is written", || fs::read_to_string(&logs[0]).unwrap().lines().count() == 1);
    }
}

#[test]
fn each_error_log_gets_the_lines_of_its_block_at_its_level_in_the_format_of_nginx() {
    let dead = free_address();
    let home = Home::new(&format!(
        "server_name shop.test; root /no/such; error_log server.log;
         location /own {{ error_log own.log; error_log severe.log crit; proxy_pass http://{dead}; }}"
    ));
    let _process = home.serve(&mut home.nginx(&[]));
    until("it listens", || !is_refused(home.front));
    assert_eq!([get(home.front, "/a?b").status(), get(home.front, "/own").status()], [404, 502]);

    let read = |name| fs::read_to_string(home.path(name)).unwrap();
    let only_line = |name| {
        until("the line is written", || read(name).ends_with('\n'));
        let line = read(name);
        let (start, rest) = line.split_once(": *").unwrap();
        let shape = start.replace(|character: char| character.is_ascii_digit(), "");
        assert_eq!(shape, "// :: [error] #", "{line}");
        rest.split_once(' ').unwrap().1.to_owned()
    };
    let context = "client: 127.0.0.1, server: shop.test, request:";
    assert_eq!(
        only_line("server.log"),
        format!(
            "open() \"/no/such/a\" failed (2: No such file or directory), {context} \
             \"GET /a?b HTTP/1.1\", host: \"test\"\n"
        )
    );
    assert_eq!(
        only_line("own.log"),
        format!(
            "connect() failed (111: Connection refused) while connecting to upstream, {context} \
             \"GET /own HTTP/1.1\", upstream: \"http://{dead}/own\", host: \"test\"\n"
        )
    );
    assert_eq!(read("severe.log"), "");
}
