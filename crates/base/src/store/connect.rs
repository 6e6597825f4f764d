//! Builds the client for a URL's scheme.

use std::sync::Arc;

use object_store::ObjectStore;

use super::cloud::{Bucket, secrets};
use super::runtime;
use crate::error::{Result, bail};

pub fn connect(bucket: &Bucket) -> Result<Arc<dyn ObjectStore>> {
    let location = &bucket.root;
    let (url, _) = location.split();
    let authority = url.split_once("://").map_or("", |(_, authority)| authority);
    // The clients panic on what cannot be part of a request.
    if authority.contains(|it: char| !it.is_ascii_alphanumeric() && !"-._:@[]".contains(it)) {
        bail!(Invalid, "{authority:?} is not a bucket's or a host's name");
    }
    let runtime = runtime()?;
    let _inside = runtime.enter();
    match location.scheme() {
        "s3" | "oss" | "cosn" => Ok(Arc::new(bucket.s3()?)),
        "gs" => Ok(Arc::new(bucket.google()?)),
        _ if location.is_in_azure() => Ok(Arc::new(bucket.azure()?)),
        other => bail!(
            Unsupported,
            "{other}:// is not a store that tarnfs knows; use a path, s3://, gs://, abfss://, oss://, cosn:// or hdfs://"
        ),
    }
}

/// Takes secrets out of a client's or a server's message. Servers echo keys and session tokens
/// in their errors, and a signed URL carries its signature in its query.
pub fn redact(message: &str) -> String {
    // The rest of an S3 error repeats the request, with any token that a role was given.
    let brief = message.split_once("<Error>").map(|(head, body)| {
        let tag = |name| body.split_once(name).and_then(|(_, rest)| rest.split('<').next());
        format!(
            "{head}{}",
            [tag("<Code>"), tag("<Message>")].map(Option::unwrap_or_default).join(": ")
        )
    });
    let message = brief.as_deref().unwrap_or(message);
    let without_query = |word: &str| match word.split_once('?') {
        Some((url, _)) if url.contains("://") => url.to_owned(),
        _ => word.to_owned(),
    };
    let message = message.split(' ').map(without_query).collect::<Vec<_>>().join(" ");
    secrets().fold(message, |message, secret| message.replace(&secret, "<secret>"))
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_the_code_and_message_of_an_s3_error_are_shown() {
        let reply =
            "400: <Error><Code>ExpiredToken</Code><Message>Expired.</Message><Token-0>hunter2";
        assert_eq!(super::redact(reply), "400: ExpiredToken: Expired.");
    }
}
