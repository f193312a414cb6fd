//! A balancer inside a program: `cargo run --example embed`.
//!
//! It starts two small web servers and balances over them, and then moves all traffic to one.

use std::{
    error::Error,
    io::{self, BufRead, BufReader, Write},
    net::{SocketAddr, TcpListener, TcpStream},
};

use evenkeel::{Config, Listener, Pool, Server};

fn main() -> Result<(), Box<dyn Error>> {
    let (blue, green) = (web_server("blue")?, web_server("green")?);

    let server = Server::start(config(&[blue, green])?)?;
    let front = server.address("web").ok_or("the listener has no address")?;
    println!("both: {} {}", fetch(front)?, fetch(front)?);

    server.apply(config(&[green])?)?;
    println!("only green: {} {}", fetch(front)?, fetch(front)?);

    for upstream in &server.status().pools[0].upstreams {
        println!(
            "{} is {}, and has had {} requests",
            upstream.address, upstream.state, upstream.total
        );
    }
    server.shutdown();
    Ok(())
}

fn config(upstreams: &[SocketAddr]) -> Result<Config, evenkeel::Error> {
    Config::builder()
        .listener(Listener::http("127.0.0.1:0").name("web").pool("app"))
        .pool("app", Pool::new().upstreams(upstreams.iter().copied()).set("health.check", "http"))
        .build()
}

/// Answers every request with its name.
fn web_server(name: &'static str) -> io::Result<SocketAddr> {
    let socket = TcpListener::bind("127.0.0.1:0")?;
    let address = socket.local_addr()?;
    std::thread::spawn(move || {
        for mut stream in socket.incoming().flatten() {
            BufReader::new(&stream).lines().map_while(Result::ok).find(String::is_empty);
            let _ = write!(stream, "HTTP/1.0 200 OK\r\n\r\n{name}");
        }
    });
    Ok(address)
}

fn fetch(address: SocketAddr) -> io::Result<String> {
    let mut stream = TcpStream::connect(address)?;
    stream.write_all(b"GET / HTTP/1.0\r\n\r\n")?;
    Ok(io::read_to_string(stream)?.lines().last().unwrap_or_default().to_owned())
}
