//! The public [`Server`]: a handle that sends commands to a control thread, which owns the real
//! server.

use std::{
    fmt,
    net::{SocketAddr, TcpListener, UdpSocket},
    os::unix::net::UnixListener,
    sync::Arc,
};

use socket2::Socket;
use tokio::sync::{mpsc, oneshot};

use super::{Config, Error, ErrorKind};
use crate::{
    config::{ListenAddress, Report, Style},
    net::inherited::Inherited,
    runtime::Thread,
    server::{self, ServerEvent, StartError, State, status::Status},
};

/// A running load balancer.
///
/// Dropping the server closes all its connections at once. Call [`shutdown`](Self::shutdown) to let
/// them finish first.
///
/// The server runs on its own threads, and its methods may be called from any thread, inside or
/// outside an async runtime. [`apply`](Self::apply) and `shutdown` can block for a while, so each
/// has an `async` version that works in any runtime.
///
/// # Example
///
/// Move a listener from one upstream to another, without closing its socket:
///
/// ```
/// use evenkeel::{Config, Listener, Server};
///
/// # let apps = [(); 2].map(|()| std::net::TcpListener::bind("127.0.0.1:0").unwrap());
/// # let [old, new] = apps.each_ref().map(|app| app.local_addr().unwrap());
/// let config_for = |app| Config::builder().listener(Listener::http("127.0.0.1:0").upstream(app)).build();
/// let server = Server::start(config_for(old)?)?;
/// let before = server.addresses();
///
/// server.apply(config_for(new)?)?;
/// assert_eq!(server.addresses(), before);
/// assert_eq!(server.status().config.generation, 2);
/// # Ok::<(), evenkeel::Error>(())
/// ```
pub struct Server {
    state: Arc<State>,
    admin: Option<SocketAddr>,
    /// The control thread and the channel to it. The thread ends when the sender is dropped. This
    /// is `None` only during `drop`.
    control: Option<(mpsc::Sender<Command>, Thread)>,
}

/// Starts a [`Server`] on sockets that your program has already bound. Create one with
/// [`Server::builder`].
///
/// Sockets are matched to listeners by address:
///
/// - A listener takes each socket whose address its `listen` covers, and then binds nothing itself.
/// - If a listener on all addresses is given only `0.0.0.0` or only `[::]`, it binds the other.
/// - A TCP socket on a wildcard address is shared by the listeners on addresses that it covers.
///
/// The sockets stay open until the server stops. A UDP socket is read by only one worker thread.
///
/// # Example
///
/// ```
/// use evenkeel::{Config, Listener, Server};
///
/// # let app = std::net::TcpListener::bind("127.0.0.1:0")?;
/// let socket = std::net::TcpListener::bind("127.0.0.1:0")?;
/// let address = socket.local_addr()?;
/// let config = Config::builder().listener(Listener::tcp(address).upstream(app.local_addr()?)).build()?;
/// let server = Server::builder(config).tcp_listener(socket).start()?;
/// assert_eq!(server.addresses(), [address]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
#[must_use]
pub struct ServerBuilder {
    config: Config,
    sockets: Vec<Socket>,
}

/// A request from the [`Server`] handle to the control thread.
enum Command {
    Apply(Box<Config>, oneshot::Sender<Result<(), Error>>),
    ReopenLogs,
    /// The control thread drops the sender once the shutdown is complete.
    ShutDown(oneshot::Sender<()>),
}

impl Server {
    /// Binds the listeners and starts the worker threads.
    ///
    /// This returns once every listener is serving. That takes up to 2 seconds if the name of an
    /// upstream is slow to resolve.
    ///
    /// # Errors
    ///
    /// Returns an [`ErrorKind::Resource`] error if, for example, an address is already in use.
    pub fn start(config: Config) -> Result<Self, Error> {
        Self::builder(config).start()
    }

    /// Returns a builder for a server that uses sockets which are already bound.
    pub fn builder(config: Config) -> ServerBuilder {
        ServerBuilder { config, sockets: Vec::new() }
    }

    /// Returns the address of the listener with this name. Use it to learn the port of a listener
    /// that asked for port 0.
    ///
    /// For a list of addresses or a range of ports, this is the first. Returns `None` if no
    /// listener has this name, or if that address is a Unix socket.
    #[must_use]
    pub fn address(&self, listener: &str) -> Option<SocketAddr> {
        let addresses = self.state.addresses();
        let (_, address) = addresses.iter().find(|(name, _)| name == listener)?;
        ip_address(address)
    }

    /// Returns the [`address`](Self::address) of every listener, in the order of the config.
    /// Listeners on Unix sockets are left out.
    #[must_use]
    pub fn addresses(&self) -> Vec<SocketAddr> {
        self.state.addresses().iter().filter_map(|(_, address)| ip_address(address)).collect()
    }

    /// Returns the admin listener's first IP address and port. Returns `None` if the config has no
    /// `[admin]`, or has it only on Unix sockets.
    #[must_use]
    pub fn admin_address(&self) -> Option<SocketAddr> {
        self.admin
    }

    /// Returns the current state of the listeners, pools and upstreams.
    #[must_use]
    pub fn status(&self) -> Status {
        self.state.status()
    }

    /// Returns the metrics for Prometheus, as the admin listener serves them at `/metrics`. Use it
    /// if your program has a metrics endpoint of its own.
    #[must_use]
    pub fn metrics(&self) -> String {
        // Only an invalid metric name could make this fail, and the names are fixed.
        self.state.metrics().unwrap_or_default()
    }

    /// Reloads the server with another config, without dropping traffic. This returns once every
    /// worker thread uses the new config.
    ///
    /// A listener on port 0 keeps its port as long as its name and its address stay the same.
    ///
    /// # Errors
    ///
    /// Returns an [`ErrorKind::Resource`] error if, for example, a new address is already in use.
    /// The old config then stays in effect, unchanged. Returns an [`ErrorKind::Stopped`] error if
    /// the server is no longer [running](Self::is_running).
    pub fn apply(&self, config: Config) -> Result<(), Error> {
        block_on(self.apply_async(config))
    }

    /// The `async` version of [`apply`](Self::apply).
    ///
    /// If the future is dropped, the config is applied either completely or not at all.
    ///
    /// # Errors
    ///
    /// Fails in the same cases as [`apply`](Self::apply).
    pub async fn apply_async(&self, config: Config) -> Result<(), Error> {
        let (reply, replied) = oneshot::channel();
        self.send(Command::Apply(Box::new(config), reply)).await;
        replied.await.unwrap_or_else(|_| Err(stopped_error()))
    }

    /// Tells the server to reopen its access log files. Call this after you have rotated them.
    pub fn reopen_logs(&self) {
        block_on(self.send(Command::ReopenLogs));
    }

    /// Returns `false` if the server has stopped by itself, which happens only if one of its
    /// threads has died.
    #[must_use]
    pub fn is_running(&self) -> bool {
        self.control.as_ref().is_some_and(|(commands, _)| !commands.is_closed())
    }

    /// Shuts down gracefully: stops accepting clients, and waits for the connections and requests
    /// in flight. The config's `[shutdown]` table sets the delay before that and the longest wait.
    pub fn shutdown(self) {
        block_on(self.shutdown_async());
    }

    /// The `async` version of [`shutdown`](Self::shutdown).
    ///
    /// If the future is dropped, all connections are closed at once.
    pub async fn shutdown_async(self) {
        let (reply, replied) = oneshot::channel();
        self.send(Command::ShutDown(reply)).await;
        let _ = replied.await;
    }

    /// Sends a command to the control thread. If that has ended, the command is dropped, which
    /// closes its reply channel.
    async fn send(&self, command: Command) {
        if let Some((commands, _)) = &self.control {
            let _ = commands.send(command).await;
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if let Some((commands, thread)) = self.control.take() {
            drop(commands);
            thread.join();
        }
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server").field("addresses", &self.addresses()).finish_non_exhaustive()
    }
}

impl ServerBuilder {
    /// Adds a TCP socket, for a `tcp`, `http` or `dns` listener or for the admin listener.
    pub fn tcp_listener(self, socket: TcpListener) -> Self {
        self.with_socket(socket.into())
    }

    /// Adds a UDP socket, for a `udp`, `dns` or `ntp` listener.
    pub fn udp_socket(self, socket: UdpSocket) -> Self {
        self.with_socket(socket.into())
    }

    /// Adds a Unix socket, for the listener whose address is `unix:` followed by this socket's
    /// path.
    pub fn unix_listener(self, socket: UnixListener) -> Self {
        self.with_socket(socket.into())
    }

    /// Starts the server, as [`Server::start`] does.
    ///
    /// # Errors
    ///
    /// Returns an [`ErrorKind::Resource`] error if, for example, an address is already in use.
    pub fn start(self) -> Result<Server, Error> {
        let mut inherited = Inherited::default();
        for socket in self.sockets {
            inherited.add(socket).map_err(|error| {
                Error::new(ErrorKind::Resource, format!("cannot use a socket: {error}"))
            })?;
        }

        let Config { source, loaded } = self.config;
        let (commands, command_receiver) = mpsc::channel(1);
        let (reply, replied) = oneshot::channel();
        let main = async move || match server::Server::start(loaded, inherited).await {
            Ok(server) => {
                let admin = server.admin_addresses().iter().find_map(ip_address);
                let _ = reply.send(Ok((server.state().clone(), admin)));
                control_loop(server, command_receiver).await;
            }
            Err(StartError::Config(problem)) => {
                let _ = reply.send(Err(resource_error(&source.report(vec![problem]))));
            }
            Err(error) => {
                let _ = reply.send(Err(Error::new(ErrorKind::Resource, error)));
            }
        };
        let thread = Thread::spawn("control".to_owned(), main).map_err(|error| {
            Error::new(ErrorKind::Resource, format!("cannot start a thread: {error}"))
        })?;
        match block_on(replied).unwrap_or_else(|_| Err(stopped_error())) {
            Ok((state, admin)) => Ok(Server { state, admin, control: Some((commands, thread)) }),
            Err(error) => {
                thread.join();
                Err(error)
            }
        }
    }

    fn with_socket(mut self, socket: Socket) -> Self {
        self.sockets.push(socket);
        self
    }
}

/// Runs on the control thread until the server is shut down, its handle is dropped or a worker
/// dies.
async fn control_loop(mut server: server::Server, mut commands: mpsc::Receiver<Command>) {
    let shutdown_reply = loop {
        tokio::select! {
            command = commands.recv() => match command {
                Some(Command::Apply(config, reply)) => {
                    let _ = reply.send(apply(&mut server, *config).await);
                }
                Some(Command::ShutDown(reply)) => {
                    tokio::select! {
                        () = server.drain() => {}
                        // The handle was dropped, because the shutdown was cancelled.
                        _ = commands.recv() => {}
                    }
                    break Some(reply);
                }
                Some(Command::ReopenLogs) => server.reopen_logs(),
                None => break None,
            },
            event = server.next_event() => match event {
                ServerEvent::Outdated => server.refresh().await,
                ServerEvent::WorkerDied => {
                    tracing::error!("a worker thread has panicked, so the server stops");
                    break None;
                }
            },
        }
    };
    let mode =
        if shutdown_reply.is_some() { server::StopMode::Graceful } else { server::StopMode::Fast };
    server.stop(mode);
    // Only now may `shutdown` return.
    drop(shutdown_reply);
}

/// Applies `config`. If that fails, the reason is also recorded for the status.
async fn apply(server: &mut server::Server, config: Config) -> Result<(), Error> {
    let Err(problem) = server.apply(config.loaded).await else { return Ok(()) };
    let report = config.source.report(vec![problem]);
    server.state().record_rejected_config(report.to_string());
    Err(resource_error(&report))
}

fn resource_error(report: &Report) -> Error {
    Error::new(ErrorKind::Resource, report.render(Style::Plain))
}

fn stopped_error() -> Error {
    Error::new(ErrorKind::Stopped, "the server has stopped")
}

fn ip_address(address: &ListenAddress) -> Option<SocketAddr> {
    match address {
        ListenAddress::Unix(_) => None,
        _ => Some(address.socket_address()),
    }
}

/// Blocks on `future`, exempt from tokio's cooperative budget. The caller may be a tokio task that
/// has used up its budget, and a channel would then never become ready.
fn block_on<T>(future: impl Future<Output = T>) -> T {
    pollster::block_on(tokio::task::coop::unconstrained(future))
}
