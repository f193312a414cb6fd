//! Real switchovers of PostgreSQL and Redis, behind the example configs.

use std::{
    fs,
    io::{ErrorKind, Read, Write},
    net::{SocketAddr, TcpStream},
    path::{Path, PathBuf},
    process::Command,
};

use rustix::process::Signal;

use crate::kit::*;

/// A balancer that serves one of the examples, with nothing but its addresses changed.
struct Cluster {
    balancer: Balancer,
    writes: SocketAddr,
    reads: SocketAddr,
}

impl Cluster {
    /// `port` is the database's usual port, which the example uses for writes.
    fn start(example: &str, port: u16, servers: [SocketAddr; 2]) -> Self {
        let [writes, reads] = [(); 2].map(|()| free_address());
        let launch = Launch::new();
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("config/examples").join(example);
        let mut config = fs::read_to_string(path).unwrap();
        for (written, actual) in [
            ("127.0.0.1:9900".to_owned(), launch.admin),
            (format!(":{port}"), writes),
            (format!(":{}", port + 1), reads),
            (format!("192.0.2.2:{port}"), servers[0]),
            (format!("192.0.2.3:{port}"), servers[1]),
        ] {
            let written = format!("\"{written}\"");
            assert!(config.contains(&written), "{written}");
            config = config.replace(&written, &format!("\"{actual}\""));
        }
        fs::write(launch.path(), config).unwrap();
        let balancer = launch.start_on_existing_file();
        until("it is ready", || get(balancer.admin, "/readyz").status() == 200);
        Self { balancer, writes, reads }
    }

    /// Waits until `pool` has exactly these servers up.
    #[track_caller]
    fn await_up(&self, pool: &str, servers: &[SocketAddr]) {
        until(&format!("{pool} is {servers:?}"), || {
            let status = self.balancer.status();
            let pools = status["pools"].as_array().unwrap();
            let pool = pools.iter().find(|other| other["name"] == pool).unwrap();
            let upstreams = pool["upstreams"].as_array().unwrap().iter();
            let up = upstreams.filter(|upstream| upstream["state"] == "up");
            up.map(|upstream| upstream["address"].as_str().unwrap())
                .eq(servers.iter().map(ToString::to_string))
        });
    }
}

/// Returns a command for one of PostgreSQL's server programs, which Debian keeps off `PATH`.
///
/// They refuse to run as root. In a user namespace they see another user, who owns the test's
/// files.
fn postgresql_program(name: &str) -> Command {
    let versions = fs::read_dir("/usr/lib/postgresql").expect("postgresql is not installed");
    let programs = versions.map(|version| version.unwrap().path().join("bin").join(name));
    let program = programs.filter(|program| program.is_file()).max();
    let mut command = tool("unshare");
    command.arg("--map-user=nobody").arg(program.expect("postgresql is not installed"));
    command
}

struct Postgres {
    process: Process,
    address: SocketAddr,
    data: PathBuf,
}

impl Postgres {
    fn start(data: PathBuf, address: SocketAddr) -> Self {
        let mut command = postgresql_program("postgres");
        command.arg("-D").arg(&data);
        command.args(["-h", "127.0.0.1", "-p", &address.port().to_string(), "-k", "", "-F"]);
        command.args(["-c", "shared_buffers=4MB", "-c", "dynamic_shared_memory_type=mmap"]);
        let mut process = Process::spawn(&mut command);
        until("PostgreSQL accepts logins", || {
            assert!(process.is_running());
            process.stderr().contains("ready to accept")
        });
        Self { process, address, data }
    }

    /// Shuts down cleanly, which sends the rest of the write-ahead log to the replicas.
    fn stop(&mut self) {
        self.process.signal(Signal::INT);
        self.process.finish();
    }
}

impl Drop for Postgres {
    /// An immediate shutdown frees the shared memory, which SIGKILL would leave behind.
    fn drop(&mut self) {
        if self.process.is_running() {
            self.process.signal(Signal::QUIT);
            self.process.finish();
        }
    }
}

fn connection_string(address: SocketAddr) -> String {
    format!("host={} port={} user=admin dbname=postgres", address.ip(), address.port())
}

fn psql(address: SocketAddr) -> Command {
    let mut command = tool("psql");
    command.args(["-XqAt", "-v", "ON_ERROR_STOP=1", &connection_string(address)]);
    command
}

#[track_caller]
fn sql(address: SocketAddr, statement: &str) -> String {
    Process::run(psql(address).args(["-c", statement])).output().trim().to_owned()
}

/// Inserts a row, and returns the port of the server that took it.
const INSERT: &str = "INSERT INTO notes VALUES (inet_server_port()) RETURNING port";

#[test]
fn postgresql_writes_follow_the_primary_through_a_switchover() {
    let directory = tempfile::tempdir().unwrap();
    let [data_a, data_b] = ["a", "b"].map(|name| directory.path().join(name));
    let options = ["--no-sync", "--no-locale", "--auth=trust", "--username=admin"];
    Process::run(postgresql_program("initdb").args(options).arg(&data_a)).output();
    let mut a = Postgres::start(data_a, free_address());
    sql(a.address, "CREATE ROLE evenkeel LOGIN; CREATE TABLE notes (port int)");
    let mut backup = postgresql_program("pg_basebackup");
    backup.args(["--no-sync", "--checkpoint=fast", "-R", "-d", &connection_string(a.address)]);
    Process::run(backup.arg("-D").arg(&data_b)).output();
    let b = Postgres::start(data_b, free_address());
    let [port_a, port_b] = [&a, &b].map(|server| server.address.port().to_string());

    // The replica is listed first, so round-robin would send it the first write.
    let cluster = Cluster::start("postgresql.toml", 5432, [b.address, a.address]);
    for _ in 0..2 {
        assert_eq!(sql(cluster.writes, INSERT), port_a);
    }
    assert_eq!(sql(cluster.reads, "SELECT inet_server_port()"), port_b);
    let reason = cluster.balancer.await_state(b.address, "down");
    assert!(reason.contains("step 5") && reason.contains("read_only=on"), "{reason}");

    // The old primary is fenced but keeps running, so only the balancer can end this session.
    let mut session = Process::spawn(psql(cluster.writes).args([
        "-c",
        r"\echo open",
        "-c",
        "SELECT pg_sleep(60)",
    ]));
    until("the session is open", || session.stdout().contains("open"));
    sql(a.address, "ALTER SYSTEM SET default_transaction_read_only = on");
    sql(a.address, "SELECT pg_reload_conf()");
    let ended = session.finish();
    assert!(ended.stderr.contains("connection to server was lost"), "{ended:?}");
    assert!(!Process::run(psql(cluster.writes).args(["-c", "SELECT 1"])).status.success());

    a.stop();
    assert_eq!(sql(b.address, "SELECT pg_promote()"), "t");
    fs::write(a.data.join("standby.signal"), "").unwrap();
    let follow = format!("primary_conninfo = '{}'", connection_string(b.address));
    fs::write(a.data.join("postgresql.auto.conf"), follow).unwrap();
    let a = Postgres::start(a.data.clone(), a.address);

    cluster.await_up("primary", &[b.address]);
    cluster.await_up("replicas", &[a.address]);
    for _ in 0..2 {
        assert_eq!(sql(cluster.writes, INSERT), port_b);
    }
    until("the new replica has every row", || {
        sql(cluster.reads, "SELECT inet_server_port(), count(*) FROM notes")
            == format!("{port_a}|4")
    });
}

fn redis_server(config: &str) -> Server {
    let address = free_address();
    let config = format!(
        "bind {}\nport {}\nsave \"\"\nrepl-diskless-sync-delay 0\n{config}",
        address.ip(),
        address.port()
    );
    let files = [("redis.conf", config.as_bytes())];
    Server::spawn(tool("redis-server").arg("./redis.conf"), address, &files).accepting()
}

#[track_caller]
fn redis_cli(address: SocketAddr, command: &str) -> String {
    let mut client = tool("redis-cli");
    client.args(["-h", &address.ip().to_string(), "-p", &address.port().to_string()]);
    Process::run(client.args(command.split(' '))).output().trim().to_owned()
}

#[track_caller]
fn increment(mut session: &TcpStream) -> String {
    session.write_all(b"INCR count\r\n").unwrap();
    read_line(session).trim().to_owned()
}

#[test]
fn redis_writes_follow_the_primary_through_a_switchover() {
    let a = redis_server("");
    let b = redis_server(&format!("replicaof {} {}", a.address.ip(), a.address.port()));

    // The replica is listed first, so round-robin would send it the first write.
    let cluster = Cluster::start("redis.toml", 6379, [b.address, a.address]);
    let mut session = connect(cluster.writes);
    assert_eq!(increment(&session), ":1");
    assert_eq!(redis_cli(cluster.writes, "INCR count"), "2");
    let reason = cluster.balancer.await_state(b.address, "down");
    assert!(reason.contains("step 2") && reason.contains(r"\r\nslave\r\n"), "{reason}");
    cluster.await_up("replicas", &[b.address]);
    until("the replica is online", || redis_cli(a.address, "INFO replication").contains("=online"));

    // Redis keeps its clients when it becomes a replica, so it is the balancer that ends this one.
    assert_eq!(redis_cli(a.address, "FAILOVER"), "OK");
    assert_eq!(session.read(&mut [0]).unwrap_err().kind(), ErrorKind::ConnectionReset);

    cluster.await_up("primary", &[b.address]);
    cluster.await_up("replicas", &[a.address]);
    assert_eq!(increment(&connect(cluster.writes)), ":3");
    assert_eq!(redis_cli(cluster.writes, "INCR count"), "4");
    until("the new replica has the count", || redis_cli(cluster.reads, "GET count") == "4");
    assert!(redis_cli(cluster.reads, "ROLE").starts_with("slave"));
}
