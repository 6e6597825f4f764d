//! S3, and Alibaba's OSS and Tencent's COS through their S3 interfaces.

use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey};
use url::{Host, Url};

use super::aws::{self, AwsAccount};
use super::settings::parse_endpoint;
use super::transport::ForbidOverwrite;
use super::{Bucket, RETRY, Settings};
use crate::error::{Result, bail, err};
use crate::store::remote::store_error;

/// A store that speaks S3, but has its own variables and its own way to refuse an overwrite.
struct Vendor {
    scheme: &'static str,
    /// Takes the place of `AWS` in the names of variables.
    prefix: &'static str,
    /// The vendor's own names for the key's id, its secret and the session token.
    keys: [&'static str; 3],
    /// An endpoint's host is `host_start`, the region, and then `domain`.
    host_start: &'static str,
    domain: &'static str,
    forbid_overwrite: &'static str,
}

static VENDORS: [Vendor; 2] = [
    Vendor {
        scheme: "oss",
        prefix: "OSS",
        keys: ["OSS_ACCESS_KEY_ID", "OSS_ACCESS_KEY_SECRET", "OSS_SESSION_TOKEN"],
        host_start: "oss-",
        domain: ".aliyuncs.com",
        forbid_overwrite: "x-oss-forbid-overwrite",
    },
    Vendor {
        scheme: "cosn",
        prefix: "COS",
        keys: ["TENCENTCLOUD_SECRET_ID", "TENCENTCLOUD_SECRET_KEY", "TENCENTCLOUD_SESSION_TOKEN"],
        host_start: "cos.",
        domain: ".myqcloud.com",
        forbid_overwrite: "x-cos-forbid-overwrite",
    },
];

impl Bucket {
    pub fn s3(&self) -> Result<AmazonS3> {
        let named = VENDORS.iter().find(|vendor| vendor.scheme == self.root.scheme());
        let (name, settings) = match named {
            Some(vendor) => vendor.as_aws(self.authority(), &self.settings()?)?,
            None => (self.authority(), self.settings()?),
        };
        check_encryption(&settings)?;
        let options = settings.client_options("AWS_").into_iter();
        let mut builder =
            options.fold(AmazonS3Builder::new(), |all, (key, value)| all.with_config(key, value));

        let account = AwsAccount::new(settings)?;
        let credentials = self.vended.as_ref().unwrap_or(&account.credentials).provider(aws::keys);
        let mut endpoint = account.chosen_endpoint("s3")?;
        // The client knows only the domain of the regions outside China.
        if endpoint.is_none() && account.domain() != "amazonaws.com" {
            endpoint = Some(account.endpoint("s3")?);
            builder = builder.with_virtual_hosted_style_request(false);
        }
        if let Some(endpoint) = &endpoint {
            let address = endpoint.as_str().trim_end_matches('/');
            // Whoever names an http:// endpoint means it, as other S3 tools assume.
            builder = builder
                .with_config(AmazonS3ConfigKey::S3Endpoint, address)
                .with_allow_http(endpoint.scheme() == "http");
        }

        let host = endpoint.as_ref().and_then(Url::host_str).unwrap_or_default();
        let vendor = named.or(VENDORS.iter().find(|vendor| host.ends_with(vendor.domain)));
        let mut transport = self.transport();
        transport.forbid_overwrite = vendor.map(|vendor| ForbidOverwrite {
            header: vendor.forbid_overwrite,
            credentials: credentials.clone(),
            region: account.region.clone(),
        });
        let builder = builder.with_bucket_name(name).with_region(&account.region);
        let builder = builder.with_credentials(credentials).with_http_connector(transport);
        builder.with_retry(RETRY).build().map_err(store_error)
    }
}

impl Vendor {
    /// The bucket's name, and the vendor's variables under AWS's names. AWS's own variables and
    /// profiles are left out, so that its keys go to nobody else.
    fn as_aws<'a>(&self, authority: &'a str, own: &Settings) -> Result<(&'a str, Settings)> {
        let Self { prefix, host_start, domain, .. } = self;
        // Alibaba's own Hadoop connector puts the endpoint after the bucket's name.
        let (name, host) = authority.split_once('.').unwrap_or((authority, ""));
        // A table's metadata must not be able to send a signed request to any host that it likes.
        // The bucket's name becomes part of the host, and a colon would cut off the rest of that.
        if !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-') {
            bail!(Invalid, "{name:?} is not a bucket's name");
        }
        let is_vendors = host.starts_with(host_start) && host.ends_with(domain);
        if !host.is_empty() && !is_vendors {
            bail!(Unsupported, "{host} is not a host of {prefix}'s S3 interface");
        }
        let region = own.word(&format!("{prefix}_REGION"))?;
        let variable = format!("{prefix}_ENDPOINT");
        let address = match (own.word(&variable)?, host, region) {
            (Some(address), ..) if address.contains("://") => address.to_owned(),
            (Some(host), ..) => format!("https://{host}"),
            (None, "", Some(region)) => format!("https://{host_start}{region}{domain}"),
            (None, "", None) => bail!(Invalid, "set {prefix}_REGION or {variable}"),
            (None, host, _) => format!("https://{host}"),
        };
        let mut endpoint = parse_endpoint(&variable, &address)?;
        let host = endpoint.host_str().unwrap_or_default().to_owned();
        let in_host = host.strip_prefix(host_start).and_then(|rest| rest.strip_suffix(domain));
        let region = region.or(in_host.map(|region| region.trim_end_matches("-internal")));
        // Both vendors want the bucket's name in the host, where there is room for one.
        let is_virtual = matches!(endpoint.host(), Some(Host::Domain(_)));
        if is_virtual {
            let with_bucket = endpoint.set_host(Some(&format!("{name}.{host}")));
            with_bucket.map_err(|_| err!(Invalid, "{name:?} is not a bucket's name"))?;
        }

        let renamed = own.iter().filter_map(|(name, value)| {
            Some((format!("AWS_{}", name.strip_prefix(prefix)?.strip_prefix('_')?), value))
        });
        let [id, secret, token] = self.keys;
        let derived = [
            ("AWS_ACCESS_KEY_ID", own.required(id)?),
            ("AWS_SECRET_ACCESS_KEY", own.required(secret)?),
            ("AWS_SESSION_TOKEN", own.word(token)?.unwrap_or_default()),
            ("AWS_REGION", region.unwrap_or_default()),
            ("AWS_ENDPOINT_URL_S3", endpoint.as_str()),
            ("AWS_VIRTUAL_HOSTED_STYLE_REQUEST", if is_virtual { "true" } else { "false" }),
            ("AWS_CONFIG_FILE", "/dev/null"),
            ("AWS_SHARED_CREDENTIALS_FILE", "/dev/null"),
        ];
        Ok((name, renamed.chain(derived.map(|(name, value)| (name.to_owned(), value))).collect()))
    }
}

/// The client passes over a key that its kind of encryption does not use, and would write without it.
fn check_encryption(settings: &Settings) -> Result<()> {
    const KIND: &str = "AWS_SERVER_SIDE_ENCRYPTION";
    let kind = settings.get(KIND).unwrap_or_default();
    if !["", "AES256", "aws:kms", "aws:kms:dsse", "sse-c"].contains(&kind) {
        bail!(Invalid, "{KIND} must be AES256, aws:kms, aws:kms:dsse or sse-c");
    }
    for (key, needed) in
        [("AWS_SSE_KMS_KEY_ID", "aws:kms"), ("AWS_SSE_CUSTOMER_KEY_BASE64", "sse-c")]
    {
        if settings.word(key)?.is_some() && !kind.starts_with(needed) {
            bail!(Invalid, "{key} is used only with {KIND}={needed}");
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_vendors_endpoint_comes_from_its_region_or_the_url() {
        let [oss, cos] = &VENDORS;
        for (vendor, authority, region, endpoint, signed_for) in [
            (oss, "b", "cn-beijing", "https://b.oss-cn-beijing.aliyuncs.com/", "cn-beijing"),
            (
                oss,
                "b.oss-cn-beijing-internal.aliyuncs.com",
                "",
                "https://b.oss-cn-beijing-internal.aliyuncs.com/",
                "cn-beijing",
            ),
            (
                cos,
                "b-125",
                "ap-beijing",
                "https://b-125.cos.ap-beijing.myqcloud.com/",
                "ap-beijing",
            ),
        ] {
            let named = format!("{}_REGION", vendor.prefix);
            let own = [(vendor.keys[0], "id"), (vendor.keys[1], "secret"), (&named, region)];
            let (_, settings) = vendor.as_aws(authority, &own.into_iter().collect()).unwrap();
            assert_eq!(settings.get("AWS_ENDPOINT_URL_S3"), Some(endpoint));
            assert_eq!(settings.get("AWS_REGION"), Some(signed_for));
        }
    }
}
