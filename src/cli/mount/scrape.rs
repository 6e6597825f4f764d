//! `--metrics-listen`: the metrics over HTTP, for Prometheus to scrape.

use std::net::TcpListener;
use std::sync::Arc;

use tiny_http::{Header, Method, Response, Server};

use tarnfs_base::error::{Context, Result, err};

use crate::warehouse::{User, Warehouse};

const CONTENT_TYPE: &str = "Content-Type: text/plain; version=0.0.4; charset=utf-8";

/// Takes the address, so that one which is in use fails before anything is mounted.
pub fn listen(address: &str) -> Result<Server> {
    let listener =
        TcpListener::bind(address).context(format_args!("--metrics-listen {address}"))?;
    Server::from_listener(listener, None).map_err(|error| err!(Io, "--metrics-listen: {error}"))
}

/// Answers on a thread of its own, with the series of every table.
pub fn serve(server: Server, warehouse: Arc<Warehouse>) -> Result<()> {
    let answer = move || {
        let everyone = User { uid: warehouse.access().mount.owner, ..User::default() };
        for request in server.incoming_requests() {
            let mut response = match (request.method(), request.url().split('?').next()) {
                (Method::Get | Method::Head, Some("/metrics")) => {
                    warehouse.survey_if_due();
                    Response::from_data(warehouse.metrics(&everyone))
                }
                _ => Response::from_data("only GET /metrics is served\n").with_status_code(404),
            };
            CONTENT_TYPE.parse::<Header>().into_iter().for_each(|it| response.add_header(it));
            // A client that does not read its answer must not hold up the next.
            let respond = move || request.respond(response).ok();
            std::thread::Builder::new().name("scrape".into()).spawn(respond).ok();
        }
    };
    std::thread::Builder::new().name("metrics".into()).spawn(answer)?;
    Ok(())
}
