//! Chooses the source of AWS credentials, in the order of AWS's own tools.
//!
//! reqsign speaks to each source. Its own chain is not used: it goes on to the next source when one
//! fails, and so would act as someone else, and its roles ignore a chosen STS endpoint.

use reqsign_aws_v4::{
    AssumeRoleCredentialProvider, AssumeRoleWithWebIdentityCredentialProvider, Credential,
    ECSCredentialProvider, IMDSv2CredentialProvider, ProcessCredentialProvider, Profile,
    RequestSigner, SSOCredentialProvider, SharedConfig, StaticCredentialProvider,
};
use reqsign_core::{ProvideCredential, Signer};
use url::Url;

use super::context::context;
use crate::error::{Context, Error, ErrorKind, Result, bail, err};
use crate::store::cloud::{Issued, Settings};
use crate::store::{block_on, redact};

/// It stops a cycle of `source_profile`s.
const MAX_ROLES: usize = 8;
const SESSION_NAME: &str = "tarnfs";

pub struct CredentialChain {
    pub settings: Settings,
    pub region: String,
    /// The chosen STS endpoint. A mistake in it matters only if a role is assumed.
    pub sts: Result<Option<Url>>,
}

impl CredentialChain {
    pub fn issue(&self) -> Result<Issued> {
        let found = self.find()?;
        let variables = [
            ("AWS_ACCESS_KEY_ID", found.access_key_id),
            ("AWS_SECRET_ACCESS_KEY", found.secret_access_key),
            ("AWS_SESSION_TOKEN", found.session_token.unwrap_or_default()),
        ];
        Ok(Issued {
            variables: variables.into_iter().collect(),
            expires_ms: found.expires_in.map(|time| time.as_second().saturating_mul(1000)),
        })
    }

    fn find(&self) -> Result<Credential> {
        let get = |name| self.settings.get(name);
        if get("AWS_ACCESS_KEY_ID").or(get("AWS_SECRET_ACCESS_KEY")).is_some() {
            return self.of_variables();
        }
        let web_identity = get("AWS_ROLE_ARN").zip(get("AWS_WEB_IDENTITY_TOKEN_FILE"));
        if get("AWS_PROFILE").is_some() || web_identity.is_none() {
            let profile = profile(&self.settings, None)?;
            let subject = format!("the AWS profile {}", profile.name());
            match self.of_profile(&profile, 0).context(&subject)? {
                Some(found) => return Ok(found),
                // A profile may give only a region, and leave credentials to the machine.
                None if profile.name() == "default" || profile.get("region").is_some() => {}
                None => bail!(Denied, "{subject} does not exist, or names no credentials"),
            }
        }
        if let Some((role, token_file)) = web_identity {
            return self.of_web_identity(role, token_file, get("AWS_ROLE_SESSION_NAME"));
        }
        let container =
            ["RELATIVE", "FULL"].map(|it| format!("AWS_CONTAINER_CREDENTIALS_{it}_URI"));
        if container.iter().any(|name| self.settings.get(name).is_some()) {
            return self.of_container();
        }
        self.of_instance().context(
            "no AWS credentials were found; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or \
             AWS_PROFILE",
        )
    }

    fn of_variables(&self) -> Result<Credential> {
        let keys = super::keys(&self.settings)?;
        Ok(Credential {
            access_key_id: keys.key_id,
            secret_access_key: keys.secret_key,
            session_token: keys.token,
            expires_in: None,
        })
    }

    /// `roles` is the number of roles that wait on this profile as their source.
    fn of_profile(&self, profile: &Profile, roles: usize) -> Result<Option<Credential>> {
        let Some(role) = profile.get("role_arn") else { return self.without_role(profile) };
        let session = profile.get("role_session_name");
        if let Some(token_file) = profile.get("web_identity_token_file") {
            return self.of_web_identity(role, token_file, session).map(Some);
        }
        if profile.get("mfa_serial").is_some() {
            bail!(Unsupported, "mfa_serial needs someone to type a code; use credential_process");
        }
        let source = match (profile.get("source_profile"), profile.get("credential_source")) {
            (Some(_), None) if roles >= MAX_ROLES => {
                bail!(Limit, "source_profile leads in a circle, or through over {MAX_ROLES} roles")
            }
            (Some(name), None) => {
                let source = self::profile(&self.settings, Some(name))?;
                // A source's own keys come before its role, which may be the one being assumed.
                let found = match name == profile.name() || has_keys(&source) {
                    true => self.without_role(&source),
                    false => self.of_profile(&source, roles + 1),
                };
                found?
                    .ok_or_else(|| err!(Denied, "its source_profile {name} has no credentials"))?
            }
            (None, Some("Environment")) => self.of_variables()?,
            (None, Some("EcsContainer")) => self.of_container()?,
            (None, Some("Ec2InstanceMetadata")) => self.of_instance()?,
            _ => bail!(
                Invalid,
                "role_arn needs one of source_profile, credential_source and web_identity_token_file"
            ),
        };
        self.assume(role, profile, &source).context(format_args!("assuming {role}")).map(Some)
    }

    fn without_role(&self, profile: &Profile) -> Result<Option<Credential>> {
        let text = |key| profile.get(key).map(str::to_owned);
        if has_keys(profile) {
            Ok(Some(Credential {
                access_key_id: text("aws_access_key_id").unwrap_or_default(),
                secret_access_key: text("aws_secret_access_key").unwrap_or_default(),
                session_token: text("aws_session_token"),
                expires_in: None,
            }))
        } else if profile.get("sso_account_id").is_some() {
            self.ask(SSOCredentialProvider::new().with_profile(profile.name())).map(Some)
        } else if let Some(command) = text("credential_process") {
            self.ask(ProcessCredentialProvider::new().with_command(command)).map(Some)
        } else {
            Ok(None)
        }
    }

    fn assume(&self, role: &str, profile: &Profile, source: &Credential) -> Result<Credential> {
        let mut keys =
            StaticCredentialProvider::new(&source.access_key_id, &source.secret_access_key);
        if let Some(token) = &source.session_token {
            keys = keys.with_session_token(token);
        }
        let signer =
            Signer::new(context(&self.settings), keys, RequestSigner::new("sts", &self.region));
        let session = profile.get("role_session_name").unwrap_or(SESSION_NAME);
        let mut request = AssumeRoleCredentialProvider::new(role.to_owned(), signer)
            .with_role_session_name(session.to_owned())
            .with_region(self.region.clone())
            .with_regional_sts_endpoint();
        if let Some(endpoint) = self.sts.clone()? {
            request = request.with_sts_endpoint(endpoint);
        }
        if let Some(id) = profile.get("external_id") {
            request = request.with_external_id(id.to_owned());
        }
        if let Some(seconds) = profile.get("duration_seconds") {
            let seconds =
                seconds.parse().map_err(|_| err!(Invalid, "duration_seconds is no number"));
            request = request.with_duration_seconds(seconds?);
        }
        self.ask(request)
    }

    fn of_web_identity(
        &self,
        role: &str,
        token_file: &str,
        session: Option<&str>,
    ) -> Result<Credential> {
        let mut request = AssumeRoleWithWebIdentityCredentialProvider::with_config(
            role.into(),
            token_file.into(),
        )
        .with_role_session_name(session.unwrap_or(SESSION_NAME).to_owned())
        .with_region(self.region.clone())
        .with_regional_sts_endpoint();
        if let Some(endpoint) = self.sts.clone()? {
            request = request.with_sts_endpoint(endpoint);
        }
        self.ask(request).context(format_args!("assuming {role} with a web identity"))
    }

    fn of_container(&self) -> Result<Credential> {
        self.ask(ECSCredentialProvider::new()).context("the container's role")
    }

    fn of_instance(&self) -> Result<Credential> {
        let is_off = self.settings.get("AWS_EC2_METADATA_DISABLED");
        if is_off.is_some_and(|flag| flag.eq_ignore_ascii_case("true")) {
            bail!(Denied, "AWS_EC2_METADATA_DISABLED rules out the instance's role");
        }
        let chosen = self.settings.get("AWS_METADATA_ENDPOINT").into_iter();
        let source =
            chosen.fold(IMDSv2CredentialProvider::new(), IMDSv2CredentialProvider::with_endpoint);
        self.ask(source).context("the instance's role")
    }

    fn ask(&self, source: impl ProvideCredential<Credential = Credential>) -> Result<Credential> {
        let found = block_on(source.provide_credential(&context(&self.settings)));
        found.map_err(refusal)?.ok_or_else(|| err!(Denied, "it gave no credentials"))
    }
}

/// A profile of `~/.aws/config` and `~/.aws/credentials`, by default the one that `AWS_PROFILE` names.
/// One that does not exist is empty.
pub fn profile(settings: &Settings, name: Option<&str>) -> Result<Profile> {
    let files = name.into_iter().fold(SharedConfig::new(), SharedConfig::with_profile);
    block_on(files.load(&context(settings))).map_err(refusal)
}

fn has_keys(profile: &Profile) -> bool {
    profile.get("aws_access_key_id").is_some()
}

fn refusal(error: reqsign_core::Error) -> Error {
    let kind = if error.is_retryable() { ErrorKind::Io } else { ErrorKind::Denied };
    Error::new(kind, redact(error.to_string().trim())).caused_by(error)
}
