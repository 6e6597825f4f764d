//! The clients for S3, OSS, COS, Azure and Google Cloud Storage: their settings, their credentials,
//! and what is changed in their requests and replies.

mod aws;
mod azure;
mod credentials;
mod doubled_slashes;
mod google;
mod s3;
mod settings;
mod transport;

use std::sync::Arc;
use std::time::Duration;

use object_store::{BackoffConfig, RetryConfig};

pub use self::aws::AwsAccount;
pub use self::credentials::{Credentials, Issued};
pub use self::doubled_slashes::{DoubledSlashes, single_slashes};
pub use self::settings::{Settings, secrets};

use self::transport::Transport;
use super::Location;

/// With the clients' 30 s timeout, a stalled request is tried twice and a refused one six times.
const RETRY: RetryConfig = RetryConfig {
    backoff: BackoffConfig {
        init_backoff: Duration::from_millis(100),
        max_backoff: Duration::from_secs(2),
        base: 2.0,
    },
    max_retries: 5,
    retry_timeout: Duration::from_secs(40),
};

/// What a client for one bucket or container is built from. Each cloud's file adds its method.
pub struct Bucket {
    pub root: Location,
    pub doubled_slashes: Arc<DoubledSlashes>,
    /// A catalog's credentials, which take the place of the user's own.
    pub vended: Option<Arc<Credentials>>,
}

impl Bucket {
    /// What stands between the URL's scheme and its path.
    fn authority(&self) -> &str {
        self.root.as_str().split_once("://").map_or("", |(_, authority)| authority)
    }

    /// The user's settings for this store, beneath those that came with a catalog's credentials.
    fn settings(&self) -> crate::error::Result<Settings> {
        let mut settings = Settings::of(&self.root)?;
        if let Some(vended) = &self.vended {
            settings.extend(&*vended.current()?);
        }
        Ok(settings)
    }

    fn transport(&self) -> Transport {
        Transport::new(self.root.clone(), self.doubled_slashes.clone())
    }
}
