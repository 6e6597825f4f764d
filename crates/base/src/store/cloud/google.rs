//! Google Cloud Storage, through its XML interface.

use object_store::gcp::{GcpCredential, GoogleCloudStorage, GoogleCloudStorageBuilder};

use super::{Bucket, RETRY, Settings};
use crate::error::Result;
use crate::store::remote::store_error;

impl Bucket {
    pub fn google(&self) -> Result<GoogleCloudStorage> {
        let settings = self.settings()?;
        let options = settings.client_options("GOOGLE_").into_iter();
        let mut builder = options.fold(GoogleCloudStorageBuilder::new(), |all, (key, value)| {
            all.with_config(key, value)
        });
        if let Some(endpoint) = settings.endpoint(&["GOOGLE_BASE_URL"])? {
            builder = builder.with_base_url(endpoint.as_str().trim_end_matches('/'));
        }
        if let Some(vended) = &self.vended {
            builder = builder.with_credentials(vended.provider(token));
        }
        let builder = builder.with_bucket_name(self.authority()).with_retry(RETRY);
        builder.with_http_connector(self.transport()).build().map_err(store_error)
    }
}

/// The OAuth token that a catalog gave.
fn token(variables: &Settings) -> Result<GcpCredential> {
    Ok(GcpCredential { bearer: variables.required("GOOGLE_OAUTH_TOKEN")?.to_owned() })
}
