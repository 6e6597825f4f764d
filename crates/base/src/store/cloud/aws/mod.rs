//! Who we are to AWS, and where its services are: for S3, for Glue, and for signed REST catalogs.

mod chain;
mod context;

use std::sync::Arc;

use bytes::Bytes;
use object_store::aws::{AwsAuthorizer, AwsCredential};
use object_store::client::HttpRequestBody;
use reqsign_aws_v4::Profile;
use url::Url;

use self::chain::CredentialChain;
use super::settings::parse_endpoint;
use super::{Credentials, Settings};
use crate::error::{Result, bail, err};

pub struct AwsAccount {
    settings: Settings,
    profile: Profile,
    pub(super) region: String,
    pub(super) credentials: Arc<Credentials>,
}

impl AwsAccount {
    /// Reads the profile now. Credentials are sought when they are first needed.
    pub fn new(settings: Settings) -> Result<Self> {
        let profile = chain::profile(&settings, None)?;
        let region = profile.region().unwrap_or("us-east-1").to_owned();
        if !region.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte)) {
            bail!(Invalid, "AWS_REGION holds {region:?}, which is not a region's name");
        }
        let sts = endpoint(&settings, &profile, "STS");
        let chain = CredentialChain { settings: settings.clone(), region: region.clone(), sts };
        let credentials = Credentials::new(None, move || chain.issue());
        Ok(Self { settings, profile, region, credentials })
    }

    /// The address of a service such as `glue`.
    pub fn endpoint(&self, service: &str) -> Result<Url> {
        match self.chosen_endpoint(service)? {
            Some(chosen) => Ok(chosen),
            None => parse_endpoint(
                "AWS_REGION",
                &format!("https://{service}.{}.{}", self.region, self.domain()),
            ),
        }
    }

    /// The address that the user has given for a service, in place of AWS's own.
    pub(super) fn chosen_endpoint(&self, service: &str) -> Result<Option<Url>> {
        endpoint(&self.settings, &self.profile, &service.to_ascii_uppercase())
    }

    pub(super) fn domain(&self) -> &'static str {
        if self.region.starts_with("cn-") { "amazonaws.com.cn" } else { "amazonaws.com" }
    }

    /// Adds the headers of Signature Version 4 to a request whose body is in memory.
    pub fn sign(&self, service: &str, request: &mut reqwest::Request) -> Result<()> {
        let body = request.body().and_then(reqwest::Body::as_bytes).unwrap_or_default();
        let mut signed = http::Request::new(HttpRequestBody::from(Bytes::copy_from_slice(body)));
        *signed.method_mut() = request.method().clone();
        *signed.uri_mut() = (request.url().as_str().parse())
            .map_err(|cause| err!(Invalid, "the address cannot be signed: {cause}"))?;
        *signed.headers_mut() = std::mem::take(request.headers_mut());
        let credential = keys(&*self.credentials.current()?)?;
        AwsAuthorizer::new(&credential, service, &self.region).authorize(&mut signed, None);
        *request.headers_mut() = signed.into_parts().0.headers;
        Ok(())
    }
}

/// The keys that three variables hold.
pub(super) fn keys(variables: &Settings) -> Result<AwsCredential> {
    let secret_key = variables.get("AWS_SECRET_ACCESS_KEY");
    Ok(AwsCredential {
        key_id: variables.required("AWS_ACCESS_KEY_ID")?.to_owned(),
        secret_key: secret_key
            .ok_or_else(|| err!(Invalid, "AWS_SECRET_ACCESS_KEY is not set"))?
            .to_owned(),
        token: variables.word("AWS_SESSION_TOKEN")?.map(str::to_owned),
    })
}

fn endpoint(settings: &Settings, profile: &Profile, service: &str) -> Result<Option<Url>> {
    let own = format!("AWS_ENDPOINT_URL_{service}");
    if let Some(chosen) = settings.endpoint(&[&own, "AWS_ENDPOINT_URL", "AWS_ENDPOINT"])? {
        return Ok(Some(chosen));
    }
    // To pass over it would send the data to AWS, when it was meant for somewhere else.
    if profile.get("services").is_some() {
        let name = profile.name();
        bail!(Unsupported, "the `services` of the AWS profile {name} are not read; set {own}");
    }
    let chosen = profile.get("endpoint_url");
    chosen.map(|text| parse_endpoint("the AWS profile's endpoint_url", text)).transpose()
}
