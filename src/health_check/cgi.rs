//! `check = "http"` for a FastCGI, uwsgi or SCGI pool: sends the GET as CGI parameters. php-fpm
//! answers it if `health.path` is its `ping.path`.

use bytes::Bytes;
use http::StatusCode;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{CheckError, HealthCheck, MAX_REPLY, unhealthy};
use crate::wire::{
    cgi::{Gateway, ParamWriter},
    fastcgi::{self, Decoder, Event},
    http::parse,
};

/// Returns the status and the start of the body.
pub async fn get(check: &HealthCheck, gateway: Gateway) -> Result<(StatusCode, Bytes), CheckError> {
    let target = check.settings.path();
    let mut params = ParamWriter::new(gateway);
    // A WSGI application takes its path from `PATH_INFO`, and PHP from `SCRIPT_NAME`.
    let is_fastcgi = matches!(gateway, Gateway::Fastcgi { .. });
    let path_params: &[_] =
        if is_fastcgi { &["SCRIPT_NAME", "SCRIPT_FILENAME"] } else { &["PATH_INFO"] };
    let fixed = [
        ("SCGI", "1"),
        ("REQUEST_METHOD", "GET"),
        ("REQUEST_URI", target.as_str()),
        ("QUERY_STRING", target.query().unwrap_or_default()),
        ("SERVER_PROTOCOL", "HTTP/1.1"),
        ("SERVER_NAME", "localhost"),
        ("SERVER_PORT", "80"),
        ("HTTP_HOST", check.authority()),
    ];
    for (name, value) in
        fixed.into_iter().chain(path_params.iter().map(|&name| (name, target.path())))
    {
        params.add(name.as_bytes(), value.as_bytes());
    }
    let mut request = params.finish().map_err(unhealthy)?;
    if is_fastcgi {
        request.extend(fastcgi::STDIN_END);
    }

    let mut channel = check.connect(None).await?;
    channel.write_all(&request).await.map_err(unhealthy)?;
    channel.flush().await.map_err(unhealthy)?;
    let mut reply = Vec::new();
    // A reset after the response loses nothing, and one before it leaves the head incomplete.
    let _ = channel.take(MAX_REPLY as u64).read_to_end(&mut reply).await;
    if is_fastcgi {
        reply = stdout_of(&reply)?;
    }
    let head = parse::cgi_response(&reply).map_err(unhealthy)?;
    let head = head.ok_or_else(|| unhealthy("the connection closed without a response"))?;
    Ok((head.status, Bytes::from(reply).slice(head.size..)))
}

fn stdout_of(mut records: &[u8]) -> Result<Vec<u8>, CheckError> {
    let mut decoder = Decoder::default();
    let mut stdout = Vec::new();
    while let Some(event) = decoder.next(&mut records).map_err(unhealthy)? {
        if let Event::Stdout(data) = event {
            stdout.extend_from_slice(data);
        }
    }
    Ok(stdout)
}
