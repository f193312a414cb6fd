//! Static files: the cache of open files, precompressed files, several ranges, and listings.

use std::{fs, net::SocketAddr};

use tempfile::TempDir;

use crate::kit::*;

fn serve(files: &[(&str, &[u8])], settings: &str) -> (Balancer, SocketAddr, TempDir) {
    let (root, front) = (tempfile::tempdir().unwrap(), free_address());
    for (name, content) in files {
        fs::write(root.path().join(name), content).unwrap();
    }
    let config = format!(
        "[[listener]]\nprotocol = 'http'\nlisten = '{front}'\nfiles.root = '{}'\n{settings}",
        root.path().display()
    );
    (Balancer::start(&config), front, root)
}

#[test]
fn a_file_that_is_rewritten_replaced_or_removed_shows_that_at_once() {
    let (_balancer, front, root) = serve(&[("a", b"one")], "");
    let path = root.path().join("a");
    let mut client = HttpClient::connect(front);
    assert_eq!(client.get("/a").text(), "one");
    fs::write(&path, "two").unwrap();
    assert_eq!(client.get("/a").text(), "two");
    fs::write(root.path().join("new"), noise(3 << 20)).unwrap();
    fs::rename(root.path().join("new"), &path).unwrap();
    assert!(client.get("/a").body == noise(3 << 20));
    fs::remove_file(&path).unwrap();
    assert_eq!(client.get("/a").status(), 404);
}

#[test]
fn a_precompressed_file_goes_to_a_client_that_accepts_its_coding() {
    let files: [(&str, &[u8]); 4] =
        [("a.css", b"plain"), ("a.css.gz", b"gzip"), ("a.css.br", b"br"), ("a.css.zst", b"zstd")];
    let (_balancer, front, _root) =
        serve(&files, "files.precompressed = ['brotli', 'zstd', 'gzip']");
    for (accepted, coding) in [("gzip, br", "br"), ("zstd, gzip", "zstd"), ("gzip", "gzip")] {
        let response = ask(front, "GET /a.css", &format!("Accept-Encoding: {accepted}\r\n"));
        assert_eq!(
            (response.header("content-encoding"), &*response.text()),
            (Some(coding), coding)
        );
        assert!(response.header("content-type").unwrap().starts_with("text/css"));
    }
    let response = get(front, "/a.css");
    assert_eq!((response.header("vary"), &*response.text()), (Some("Accept-Encoding"), "plain"));
}

#[test]
fn several_ranges_come_as_parts_unless_there_are_too_many() {
    let (_balancer, front, _root) = serve(&[("a", b"0123456789")], "max_ranges = 2");
    let response = ask(front, "GET /a", "Range: bytes=1-2,-1\r\n");
    assert_eq!(response.status(), 206);
    let body = response.text();
    assert!(
        body.contains("bytes 1-2/10\r\n\r\n12\r\n") && body.contains("bytes 9-9/10\r\n\r\n9\r\n")
    );
    assert_eq!(ask(front, "GET /a", "Range: bytes=0-0,2-2,4-4\r\n").text(), "0123456789");
    // Ranges beyond the end of the file do not count.
    assert_eq!(ask(front, "GET /a", "Range: bytes=20-21,30-31,4-4\r\n").text(), "4");
}

#[test]
fn a_listing_escapes_names_and_leaves_out_hidden_files() {
    let (_balancer, front, _root) =
        serve(&[("<b>\".txt", b""), (".secret", b"")], "files.listing = true");
    let page = get(front, "/").text();
    assert!(page.contains("&lt;b&gt;&quot;.txt</a>") && !page.contains("<b>"), "{page}");
    assert!(!page.contains("secret"));
}
