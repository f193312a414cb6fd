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

use super::{
    Certificate, Config, Error, ErrorKind, Value,
    control::{self, Command, Reply},
};
use crate::{
    config::{ListenAddress, Report, Style},
    net::inherited::Inherited,
    proxy::http::hook::Hook,
    runtime::Thread,
    server::{self, DrainAction, Embedding, StartError, State, status::Status},
};

/// A running load balancer.
///
/// Dropping the server closes all its connections at once. Call [`shutdown`](Self::shutdown) to let
/// them finish first.
///
/// The server runs on its own threads, and its methods may be called inside or outside an async
/// runtime. Those that change the server can block for a while, so each has an `async` version that
/// works in any runtime. A [`Hook`] must use those versions.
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

/// Starts a [`Server`] with a hook, with certificates from memory, or on sockets that your program
/// has already bound. Create one with [`Server::builder`].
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
#[must_use]
pub struct ServerBuilder {
    config: Config,
    sockets: Vec<Socket>,
    embedding: Embedding,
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

    /// Returns a builder for a server that needs more than a config.
    pub fn builder(config: Config) -> ServerBuilder {
        ServerBuilder { config, sockets: Vec::new(), embedding: Embedding::default() }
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
        self.ask(|reply| Command::Apply(Box::new(config), reply)).await
    }

    /// Replaces the upstreams of a pool, without a new config and without dropping traffic. Each is
    /// written as for [`Pool::upstream`](super::Pool::upstream), and the list may be empty.
    ///
    /// An upstream that stays keeps its health and its connections. From now on, the list also
    /// takes the place of the one in each config that you [`apply`](Self::apply), for as long as the
    /// pool exists. This takes up to 2 seconds if the name of an upstream is slow to resolve.
    ///
    /// # Example
    ///
    /// ```
    /// use evenkeel::{Config, Listener, Pool, Server};
    ///
    /// # let app = std::net::TcpListener::bind("127.0.0.1:0")?;
    /// # let discovered = [app.local_addr()?];
    /// let config = Config::builder()
    ///     .listener(Listener::http("127.0.0.1:0").pool("app"))
    ///     .pool("app", Pool::new().set("may_be_empty", true))
    ///     .build()?;
    /// let server = Server::start(config)?;
    ///
    /// server.set_upstreams("app", discovered)?;
    /// assert_eq!(server.status().pools[0].upstreams.len(), 1);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    ///
    /// Returns an [`ErrorKind::NotFound`] error if the config has no such pool, and an
    /// [`ErrorKind::Config`] error if an upstream is invalid. The pool then stays as it was.
    pub fn set_upstreams(
        &self,
        pool: &str,
        upstreams: impl IntoIterator<Item = impl Into<Value>>,
    ) -> Result<(), Error> {
        block_on(self.set_upstreams_async(pool, upstreams))
    }

    /// The `async` version of [`set_upstreams`](Self::set_upstreams).
    ///
    /// # Errors
    ///
    /// Fails in the same cases as [`set_upstreams`](Self::set_upstreams).
    pub async fn set_upstreams_async(
        &self,
        pool: &str,
        upstreams: impl IntoIterator<Item = impl Into<Value>>,
    ) -> Result<(), Error> {
        let upstreams =
            toml::Value::Array(upstreams.into_iter().map(|upstream| upstream.into().0).collect());
        self.ask(|reply| Command::SetUpstreams { pool: pool.to_owned(), upstreams, reply }).await
    }

    /// Stops sending new traffic to an upstream of `pool`, until it is [restored](Self::restore).
    /// What is in progress goes on, and the upstream's `active` in the [status](Self::status) counts
    /// it.
    ///
    /// `upstream` is an address or a host name. Without a port, it selects every port.
    ///
    /// # Example
    ///
    /// ```
    /// use evenkeel::{Config, Listener, Pool, Server, UpstreamState};
    ///
    /// # let app = std::net::TcpListener::bind("127.0.0.1:0")?;
    /// # let address = app.local_addr()?;
    /// let config = Config::builder()
    ///     .listener(Listener::tcp("127.0.0.1:0").pool("app"))
    ///     .pool("app", Pool::new().upstream(address))
    ///     .build()?;
    /// let server = Server::start(config)?;
    ///
    /// server.drain("app", address)?;
    /// assert_eq!(server.status().pools[0].upstreams[0].state, UpstreamState::Draining);
    /// server.restore("app", address)?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    ///
    /// Returns an [`ErrorKind::NotFound`] error if there is no such pool or upstream.
    pub fn drain(&self, pool: &str, upstream: impl fmt::Display) -> Result<(), Error> {
        block_on(self.drain_async(pool, upstream))
    }

    /// The `async` version of [`drain`](Self::drain).
    ///
    /// # Errors
    ///
    /// Fails in the same cases as [`drain`](Self::drain).
    pub async fn drain_async(&self, pool: &str, upstream: impl fmt::Display) -> Result<(), Error> {
        self.change_drain(DrainAction::Drain, pool, upstream.to_string()).await
    }

    /// Undoes [`drain`](Self::drain). An upstream that has `drain` in the config stays drained.
    ///
    /// # Errors
    ///
    /// Fails in the same cases as [`drain`](Self::drain).
    pub fn restore(&self, pool: &str, upstream: impl fmt::Display) -> Result<(), Error> {
        block_on(self.restore_async(pool, upstream))
    }

    /// The `async` version of [`restore`](Self::restore).
    ///
    /// # Errors
    ///
    /// Fails in the same cases as [`drain`](Self::drain).
    pub async fn restore_async(
        &self,
        pool: &str,
        upstream: impl fmt::Display,
    ) -> Result<(), Error> {
        self.change_drain(DrainAction::Restore, pool, upstream.to_string()).await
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

    /// Waits until the server has stopped by itself, and returns an [`ErrorKind::Stopped`] error. For
    /// a server that keeps running, this never completes. It works in any async runtime.
    ///
    /// # Example
    ///
    /// ```
    /// # async fn serve(server: evenkeel::Server, stop_signal: impl Future<Output = ()>) -> Result<(), evenkeel::Error> {
    /// tokio::select! {
    ///     error = server.failed() => return Err(error),
    ///     () = stop_signal => {}
    /// }
    /// server.shutdown_async().await;
    /// # Ok(())
    /// # }
    /// ```
    pub async fn failed(&self) -> Error {
        if let Some((commands, _)) = &self.control {
            commands.closed().await;
        }
        stopped_error()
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

    async fn change_drain(
        &self,
        action: DrainAction,
        pool: &str,
        upstream: String,
    ) -> Result<(), Error> {
        self.ask(|reply| Command::Drain { action, pool: pool.to_owned(), upstream, reply }).await
    }

    /// Sends a command to the control thread, and waits for its result.
    async fn ask(&self, command: impl FnOnce(Reply) -> Command) -> Result<(), Error> {
        let (reply, replied) = oneshot::channel();
        self.send(command(reply)).await;
        replied.await.unwrap_or_else(|_| Err(stopped_error()))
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

impl fmt::Debug for ServerBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("ServerBuilder");
        fields.field("config", &self.config).field("sockets", &self.sockets).finish_non_exhaustive()
    }
}

impl ServerBuilder {
    /// Installs a hook for the requests and responses of every HTTP listener. It replaces any
    /// earlier hook, and stays through reloads. [`Hook`] has an example.
    pub fn hook(mut self, hook: impl Hook) -> Self {
        self.embedding.hook = Some(Arc::new(hook));
        self
    }

    /// Sets the callback that supplies the certificate for each handshake of the listeners and sites
    /// with `tls.supplied`, over TCP and over QUIC. It gets the server name (SNI) in lower case, if
    /// the client has sent one.
    ///
    /// If it returns `None` or panics, the config's own certificates are used, and without any the
    /// handshake fails. It runs on a worker thread, so it must not block.
    ///
    /// # Example
    ///
    /// Serve a certificate that can be replaced at any time:
    ///
    /// ```
    /// use std::sync::{Arc, RwLock};
    ///
    /// use evenkeel::{Certificate, Config, Listener, Server};
    ///
    /// # let app = std::net::TcpListener::bind("127.0.0.1:0")?;
    /// # let made = rcgen::generate_simple_self_signed(["example.com".to_owned()])?;
    /// # let (chain, key) = (made.cert.pem(), made.signing_key.serialize_pem());
    /// let listener = Listener::http("127.0.0.1:0").upstream(app.local_addr()?).set("tls.supplied", true);
    /// let current = Arc::new(RwLock::new(Certificate::from_pem(chain, key)?));
    /// let shared = current.clone();
    /// let server = Server::builder(Config::builder().listener(listener).build()?)
    ///     .certificates(move |_server_name| Some(shared.read().ok()?.clone()))
    ///     .start()?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn certificates(
        mut self,
        choose: impl Fn(Option<&str>) -> Option<Certificate> + Send + Sync + 'static,
    ) -> Self {
        self.embedding.certificates = Some(Arc::new(move |name| Some(choose(name)?.0)));
        self
    }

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
        let main =
            async move || match server::Server::start(loaded, inherited, self.embedding).await {
                Ok(server) => {
                    let admin = server.admin_addresses().iter().find_map(ip_address);
                    let _ = reply.send(Ok((server.state().clone(), admin)));
                    control::run(server, command_receiver).await;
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
