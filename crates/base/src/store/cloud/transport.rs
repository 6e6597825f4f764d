//! Stands between object_store and HTTP, for two things that it cannot be told to do: create a file
//! only if it is absent on OSS and COS, and list keys that have a doubled slash.

use std::sync::Arc;

use http::header::{HeaderValue, IF_MATCH, IF_NONE_MATCH};
use http::{Method, StatusCode};
use object_store::ClientOptions;
use object_store::aws::{AwsAuthorizer, AwsCredentialProvider};
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService,
    ReqwestConnector,
};

use super::DoubledSlashes;
use crate::store::Location;

#[derive(Clone, Debug)]
pub struct Transport {
    bucket: Location,
    doubled_slashes: Arc<DoubledSlashes>,
    pub forbid_overwrite: Option<ForbidOverwrite>,
}

/// The header that a store takes in place of `If-None-Match: *`, and the means to sign it.
#[derive(Clone, Debug)]
pub struct ForbidOverwrite {
    pub header: &'static str,
    pub credentials: AwsCredentialProvider,
    pub region: String,
}

#[derive(Debug)]
struct Service {
    transport: Transport,
    client: HttpClient,
}

impl Transport {
    pub fn new(bucket: Location, doubled_slashes: Arc<DoubledSlashes>) -> Self {
        Self { bucket, doubled_slashes, forbid_overwrite: None }
    }
}

impl HttpConnector for Transport {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        let client = ReqwestConnector::default().connect(options)?;
        Ok(HttpClient::new(Service { transport: self.clone(), client }))
    }
}

#[async_trait::async_trait]
impl HttpService for Service {
    async fn call(&self, mut request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let Transport { bucket, doubled_slashes, forbid_overwrite } = &self.transport;
        if let Some(forbid) = forbid_overwrite.as_ref().filter(|_| request.method() == Method::PUT)
        {
            // Neither store documents this condition, and one that ignored it would break a lock.
            if request.headers().contains_key(IF_MATCH) {
                return Ok(not_implemented());
            }
            if request.headers_mut().remove(IF_NONE_MATCH).is_some() {
                forbid.add_to(&mut request).await?;
            }
        }
        let mut query = request.uri().query().unwrap_or_default().split('&');
        let is_listing = query.any(|pair| ["list-type=2", "comp=list"].contains(&pair));
        let reply = self.client.execute(request).await?;
        if !is_listing || !reply.status().is_success() {
            return Ok(reply);
        }
        let (head, body) = reply.into_parts();
        let page = doubled_slashes.tidy_listing(bucket, body.bytes().await?);
        Ok(HttpResponse::from_parts(head, page.into()))
    }
}

impl ForbidOverwrite {
    async fn add_to(&self, request: &mut HttpRequest) -> Result<(), HttpError> {
        request.headers_mut().insert(self.header, HeaderValue::from_static("true"));
        // An anonymous request has no signature to replace.
        let Some(hash) = request.headers().get("x-amz-content-sha256") else { return Ok(()) };
        // Where the body is not signed, that header holds a word in place of its hash.
        let hash = hex::decode(hash.as_bytes()).ok();
        let credential = self.credentials.get_credential().await;
        let credential =
            credential.map_err(|cause| HttpError::new(HttpErrorKind::Unknown, cause))?;
        let signer = AwsAuthorizer::new(&credential, "s3", &self.region);
        signer.with_sign_payload(hash.is_some()).authorize(request, hash.as_deref());
        Ok(())
    }
}

fn not_implemented() -> HttpResponse {
    let error = "<Error><Code>NotImplemented</Code><Message>this store cannot replace a file \
                 conditionally</Message></Error>";
    let mut reply = HttpResponse::new(error.to_owned().into());
    *reply.status_mut() = StatusCode::BAD_REQUEST;
    reply
}
