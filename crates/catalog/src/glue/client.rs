//! Glue's calls. Each is a signed POST of JSON, with its name in a header.

use std::sync::Arc;

use serde_json::{Value, json};
use url::Url;

use tarnfs_base::env::Env;
use tarnfs_base::error::{ErrorKind, Result, bail, if_found};
use tarnfs_base::store::{AwsAccount, Location, Settings};

use super::record::GlueRecord;
use crate::session::{Credentials, HttpReply, MAX_PAGES, Session};

const SERVICE: &str = "glue";

pub struct GlueClient {
    session: Session,
    endpoint: Url,
    /// Empty for the catalog of the caller's own account.
    catalog_id: String,
}

impl GlueClient {
    pub fn new(env: Arc<Env>, uri: &str) -> Result<Self> {
        let catalog_id = uri.trim_start_matches("glue://").trim_end_matches('/').to_owned();
        if !catalog_id.bytes().all(|byte| byte.is_ascii_digit()) {
            bail!(
                Invalid,
                "Glue's address is glue://, or glue://ACCOUNT_ID; its region comes from AWS_REGION"
            );
        }
        let account = AwsAccount::new(Settings::of(&Location::parse(uri)?)?)?;
        let endpoint = account.endpoint(SERVICE)?;
        let credentials = Credentials::signed(account, SERVICE);
        Ok(Self {
            session: Session::new(env, credentials, endpoint.clone())?,
            endpoint,
            catalog_id,
        })
    }

    /// Fails if Glue does not answer, or does not know us. A role may lack the right to this call.
    pub fn check(&self) -> Result<()> {
        match self.read("GetDatabases", json!({"MaxResults": 1})) {
            Err(error) if error.to_string().contains("AccessDeniedException") => Ok(()),
            reply => reply.map(drop),
        }
    }

    pub fn databases(&self) -> Result<Vec<String>> {
        let name = |database: Value| database["Name"].as_str().map(str::to_owned);
        self.pages("GetDatabases", json!({}), "DatabaseList", name)
    }

    /// `None` for a database that does not exist, and empty for one that has no location.
    pub fn database_location(&self, name: &str) -> Result<Option<String>> {
        let reply = if_found(self.read("GetDatabase", json!({"Name": name})))?;
        Ok(reply.map(|it| it["Database"]["LocationUri"].as_str().unwrap_or_default().to_owned()))
    }

    /// Succeeds if someone else has just created it.
    pub fn create_database(&self, name: &str, location: Option<&str>) -> Result<()> {
        let mut input = json!({"Name": name});
        if let Some(location) = location {
            input["LocationUri"] = json!(location);
        }
        match self.change("CreateDatabase", json!({"DatabaseInput": input})) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
            created => created,
        }
    }

    /// The names of a database's Iceberg, Hudi and Delta tables.
    pub fn tables(&self, database: &str) -> Result<Vec<String>> {
        let name = |table: Value| {
            let record = GlueRecord::read(table);
            record.format().map(|_| record.name().to_owned())
        };
        self.pages("GetTables", json!({"DatabaseName": database}), "TableList", name)
    }

    pub fn table(&self, database: &str, name: &str) -> Result<Option<GlueRecord>> {
        let reply = self.read("GetTable", json!({"DatabaseName": database, "Name": name}));
        Ok(if_found(reply)?.map(|reply| GlueRecord::read(reply["Table"].clone())))
    }

    pub fn create_table(&self, database: &str, record: &GlueRecord) -> Result<()> {
        self.change("CreateTable", json!({"DatabaseName": database, "TableInput": record.input}))
    }

    /// Fails with `Conflict` if the table has changed since the record was read.
    pub fn update_table(&self, database: &str, record: &GlueRecord) -> Result<()> {
        // Glue limits how many versions it keeps, and would otherwise keep one for every commit.
        let mut request =
            json!({"DatabaseName": database, "TableInput": record.input, "SkipArchive": true});
        if let Some(version) = &record.version {
            request["VersionId"] = json!(version);
        }
        self.change("UpdateTable", request)
    }

    pub fn delete_table(&self, database: &str, name: &str) -> Result<()> {
        self.change("DeleteTable", json!({"DatabaseName": database, "Name": name}))
    }

    /// The names that `name` gives for the items of a listing, which are in the member `list`.
    fn pages(
        &self,
        action: &str,
        mut request: Value,
        list: &str,
        name: impl Fn(Value) -> Option<String>,
    ) -> Result<Vec<String>> {
        let mut names = Vec::new();
        for _ in 0..MAX_PAGES {
            let page = self.read(action, request.clone())?;
            names.extend(page[list].as_array().into_iter().flatten().cloned().filter_map(&name));
            match page["NextToken"].as_str() {
                None | Some("") => return Ok(names),
                Some(next) => request["NextToken"] = json!(next),
            }
        }
        bail!(Limit, "Glue's listing has over {MAX_PAGES} pages")
    }

    fn read(&self, action: &str, request: Value) -> Result<Value> {
        self.call(action, request, ErrorKind::Io)?.json()
    }

    fn change(&self, action: &str, request: Value) -> Result<()> {
        self.call(action, request, ErrorKind::OutcomeUnknown).map(drop)
    }

    fn call(&self, action: &str, mut request: Value, in_doubt: ErrorKind) -> Result<HttpReply> {
        if !self.catalog_id.is_empty() {
            request["CatalogId"] = json!(self.catalog_id);
        }
        self.session.call_aws(&self.endpoint, &format!("AWSGlue.{action}"), &request, in_doubt)
    }
}
