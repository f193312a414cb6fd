//! Which changes to the file are noticed, and when.

use std::{
    fs::{self, File},
    io::Write,
    net::SocketAddr,
    os::unix::fs::symlink,
    path::PathBuf,
    time::{Duration, SystemTime},
};

use crate::kit::*;

/// A listener, and upstreams for it that are named by digits.
struct Stage {
    front: SocketAddr,
    upstreams: [TcpUpstream; 6],
}

impl Stage {
    fn new() -> Self {
        Self {
            front: free_address(),
            upstreams: ["0", "1", "2", "3", "4", "5"].map(TcpUpstream::named),
        }
    }

    fn config(&self, version: usize) -> String {
        listener("tcp", self.front, &[self.upstreams[version].address])
    }

    fn serving(&self) -> usize {
        greeting(self.front).parse().unwrap()
    }
}

const SUCCESSFUL: &str = "evenkeel_config_last_reload_successful";

#[test]
fn each_swap_of_a_config_map_applies_and_a_bad_one_changes_nothing() {
    let (stage, launch) = (Stage::new(), Launch::new());
    let preamble = launch.preamble();
    let content = |version| preamble.clone() + &stage.config(version);
    let mut map = ConfigMap::mount(launch.directory.path(), &content(0));
    let balancer = launch.start_on_existing_file();

    for (version, generation) in [(1, 2), (2, 3), (3, 3), (4, 4), (5, 5)] {
        assert_eq!(content(version).len(), content(0).len());
        if version == 3 {
            balancer.rejection_of(|| map.update(&content(3).replace("tcp", "tpc")));
            assert_eq!((stage.serving(), balancer.metric(SUCCESSFUL)), (2, 0));
        } else {
            map.update(&content(version));
            balancer.await_generation(generation);
            assert_eq!((stage.serving(), balancer.metric(SUCCESSFUL)), (version, 1));
        }
    }
    assert_eq!(balancer.metric(r#"evenkeel_config_reloads_total{result="applied"}"#), 4);
    assert_eq!(balancer.metric(r#"evenkeel_config_reloads_total{result="rejected"}"#), 1);
}

#[test]
fn reading_and_touching_the_file_is_no_reload_and_the_process_comes_to_rest() {
    let stage = Stage::new();
    let balancer = Balancer::start(&stage.config(0));
    fs::write(&balancer.path, balancer.preamble.clone() + &stage.config(1)).unwrap();
    balancer.await_generation(2);
    for _ in 0..100 {
        fs::read(&balancer.path).unwrap();
        File::options()
            .append(true)
            .open(&balancer.path)
            .unwrap()
            .set_modified(SystemTime::now())
            .unwrap();
    }
    balancer.hang_up();
    balancer.await_log("already running");

    let before = balancer.process.cpu_time();
    let_pass(1500);
    let busy = balancer.process.cpu_time().saturating_sub(before);
    assert!(busy < Duration::from_millis(150), "{busy:?} of CPU at rest");
    assert_eq!((stage.serving(), balancer.metric("evenkeel_config_reloads_total")), (1, 1));
}

#[test]
fn half_a_file_does_not_apply_while_its_writer_has_it_open() {
    let (stage, second) = (Stage::new(), free_address());
    let balancer = Balancer::start(&stage.config(0));
    let mut file = File::create(&balancer.path).unwrap();
    file.write_all((balancer.preamble.clone() + &stage.config(1)).as_bytes()).unwrap();
    // As `touch` does.
    drop(File::options().append(true).open(&balancer.path).unwrap());
    balancer.await_log("is still being written");
    assert_eq!(stage.serving(), 0);

    file.write_all(listener("tcp", second, &[stage.upstreams[2].address]).as_bytes()).unwrap();
    drop(file);
    balancer.await_generation(2);
    assert_eq!((stage.serving(), greeting(second)), (1, "2".into()));
    assert_eq!(balancer.metric("evenkeel_config_reloads_total"), 1);
}

#[test]
fn a_change_of_time_that_is_followed_by_no_close_holds_nothing_up() {
    let stage = Stage::new();
    let balancer = Balancer::start(&stage.config(0));
    fs::write(&balancer.path, balancer.preamble.clone() + &stage.config(1)).unwrap();
    File::open(&balancer.path).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
    balancer.await_generation(2);
    assert_eq!(stage.serving(), 1);
}

#[test]
fn a_file_that_is_appended_to_piece_by_piece_applies_once() {
    let stage = Stage::new();
    let balancer = Balancer::start(&stage.config(0));
    fs::write(&balancer.path, balancer.preamble.clone() + &stage.config(1)).unwrap();
    for _ in 0..8 {
        let_pass(15);
        File::options().append(true).open(&balancer.path).unwrap().write_all(b"# more\n").unwrap();
    }
    balancer.await_generation(2);
    balancer.hang_up();
    balancer.await_log("already running");
    assert_eq!((stage.serving(), balancer.generation()), (1, 2));
}

#[test]
fn an_empty_deleted_oversized_or_invalid_file_changes_nothing() {
    let stage = Stage::new();
    let balancer = Balancer::start(&stage.config(0));
    let (path, good) = (&balancer.path, fs::read(&balancer.path).unwrap());
    let faults: [(&dyn Fn(), &str); _] = [
        (&|| fs::write(path, "").unwrap(), "evenkeel.toml: the file is empty"),
        (&|| fs::remove_file(path).unwrap(), "evenkeel.toml: cannot read the file: No such file"),
        (&|| File::create(path).unwrap().set_len(1 << 40).unwrap(), "larger than 16 MiB"),
        (&|| balancer.replace_file("# nothing\n"), "there is no listener"),
        (&|| balancer.replace_file(b"# caf\xe9\n"), "evenkeel.toml:1: this is not UTF-8"),
        (&|| balancer.replace_file("\n[[listener]\n"), "evenkeel.toml:2: "),
    ];
    for (fault, cause) in faults {
        let error = balancer.rejection_of(fault);
        assert!(error.contains(cause), "{error}");
        assert_eq!((stage.serving(), balancer.metric(SUCCESSFUL)), (0, 0));
    }
    balancer.replace_file(good);
    until("the error clears", || balancer.status()["config"]["error"].is_null());
    assert_eq!((balancer.generation(), balancer.metric(SUCCESSFUL)), (1, 1));
}

#[test]
fn the_log_shows_the_source_line_and_the_admin_listener_never_does() {
    let balancer = Balancer::start(&Stage::new().config(0));
    let error =
        balancer.rejection_of(|| balancer.replace_file("\nworkers = 'hunter2' # keep safe\n"));
    assert!(error.ends_with("evenkeel.toml:2: expected a whole number from 1 to 1024"), "{error}");
    balancer.await_log("workers = 'hunter2' # keep safe");
    for page in ["/status", "/", "/metrics"].map(|path| get(balancer.admin, path).text()) {
        assert!(!page.contains("hunter2") && !page.contains("keep safe"), "{page}");
    }
}

#[test]
fn with_no_watch_only_hup_reloads() {
    let (stage, mut launch) = (Stage::new(), Launch::new());
    launch.command.arg("--no-watch");
    let balancer = launch.start(&stage.config(0));
    balancer.replace_file(balancer.preamble.clone() + &stage.config(1));
    // Longer than a watcher's poll would take.
    let_pass(2000);
    assert_eq!(stage.serving(), 0);
    balancer.hang_up();
    balancer.await_generation(2);
    assert_eq!(stage.serving(), 1);
}

#[test]
fn a_file_behind_symlinks_is_followed_through_edits_and_moves_of_its_directory() {
    let (stage, launch) = (Stage::new(), Launch::new());
    let (elsewhere, preamble) = (tempfile::tempdir().unwrap(), launch.preamble());
    let release = |version: usize| {
        let directory = elsewhere.path().join(version.to_string());
        fs::create_dir(&directory).unwrap();
        fs::write(directory.join("lb.toml"), preamble.clone() + &stage.config(version)).unwrap();
        symlink(directory, elsewhere.path().join("next")).unwrap();
        fs::rename(elsewhere.path().join("next"), elsewhere.path().join("current")).unwrap();
    };
    release(0);
    symlink(elsewhere.path().join("current/lb.toml"), launch.path()).unwrap();
    let balancer = launch.start_on_existing_file();

    release(1);
    balancer.await_generation(2);
    assert_eq!(stage.serving(), 1);
    fs::write(elsewhere.path().join("1/lb.toml"), preamble.clone() + &stage.config(2)).unwrap();
    balancer.await_generation(3);
    assert_eq!(stage.serving(), 2);
}

/// Serves an nginx.conf that includes `conf.d/*.conf`, of which there is one. Gives that directory too.
fn with_includes(config: &str) -> (Balancer, PathBuf) {
    let mut launch = Launch::new();
    let directory = launch.directory.path().join("conf.d");
    fs::create_dir(&directory).unwrap();
    fs::write(directory.join("a.conf"), "# nothing").unwrap();
    fs::write(launch.path(), config).unwrap();
    launch.command.env("EVENKEEL_ADMIN", launch.admin.to_string());
    (launch.start_on_existing_file(), directory)
}

fn including(front: SocketAddr, version: u8) -> String {
    format!("stream {{ include conf.d/*.conf; server {{ listen {front}; return {version}; }} }}")
}

#[test]
fn other_files_that_come_and_go_in_an_included_directory_hold_up_no_change() {
    let front = free_address();
    let (balancer, directory) = with_includes(&including(front, 1));
    fs::write(&balancer.path, including(front, 2)).unwrap();
    until("the change applies", || {
        fs::write(directory.join("state"), "")
            .and(fs::remove_file(directory.join("state")))
            .unwrap();
        balancer.generation() == 2
    });
}

#[test]
fn an_unchanged_file_that_is_open_for_writing_holds_up_no_change_to_another() {
    let front = free_address();
    let (balancer, directory) = with_includes(&including(front, 1));
    // After this, the included file is no longer new to the watcher.
    balancer.replace_file(including(front, 2));
    balancer.await_generation(2);
    let _open = File::options().append(true).open(directory.join("a.conf")).unwrap();
    balancer.replace_file(including(front, 3));
    balancer.await_generation(3);
}

#[test]
fn a_link_that_is_turned_back_just_after_a_hup_applies_again() {
    let (stage, launch) = (Stage::new(), Launch::new());
    let root = launch.directory.path().to_owned();
    for version in 0..2 {
        let directory = root.join(format!("releases/{version}"));
        fs::create_dir_all(&directory).unwrap();
        fs::write(directory.join("config"), launch.preamble() + &stage.config(version)).unwrap();
    }
    // No directory that is watched sees this.
    let point_at = |version: &str| {
        symlink(version, root.join("releases/next")).unwrap();
        fs::rename(root.join("releases/next"), root.join("releases/current")).unwrap();
    };
    point_at("0");
    symlink("releases/current/config", launch.path()).unwrap();
    let balancer = launch.start_on_existing_file();
    point_at("1");
    balancer.hang_up();
    balancer.await_generation(2);
    point_at("0");
    until("the first serves again", || stage.serving() == 0);
}
