"""MIT's KDC, and the settings and servers of a Hadoop cluster that uses it."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from engines.install import installed
from engines.process import (
    free_port,
    java,
    listening,
    require_loopback_only,
    running,
    write_properties,
)
from engines.servers import write_site

REALM = "TARN.TEST"
STORE_PASSWORD = "changeit"


@dataclass
class Kdc:
    home: Path

    @property
    def env(self) -> dict[str, str]:
        """For Kerberos's own programs. The cache is one that nobody fills."""
        return {
            "KRB5_CONFIG": str(self.home / "krb5.conf"),
            "KRB5_KDC_PROFILE": str(self.home / "krb5.conf"),
            "KRB5CCNAME": f"FILE:{self.home}/no-tickets",
        }

    @property
    def jvm_flag(self) -> str:
        return f"-Djava.security.krb5.conf={self.home}/krb5.conf"

    def run(self, *command: object) -> str:
        done = subprocess.run(
            list(map(str, command)), env=os.environ | self.env, check=True, capture_output=True
        )
        return done.stdout.decode()

    def keytab(self, principal: str, *options: str) -> Path:
        """The keytab of a principal, which is added at first use with kadmin's `options`."""
        path = self.home / f"{principal.replace('/', '_')}.keytab"
        if not path.exists():
            self.run("kadmin.local", "addprinc", "-randkey", *options, principal)
            self.run("kadmin.local", "ktadd", "-k", path, principal)
        return path

    def kinit(self, principal: str, cache: Path, *options: str) -> dict[str, str]:
        """Gets a ticket, and gives the variable that names its cache."""
        self.run("kinit", "-k", "-t", self.keytab(principal), "-c", cache, *options, principal)
        return {"KRB5CCNAME": f"FILE:{cache}"}

    def core_site(self, protection: str) -> dict[str, str]:
        return {"hadoop.security.authentication": "kerberos", "hadoop.rpc.protection": protection}

    def hdfs_site(self) -> dict[str, str]:
        keytab = str(self.keytab("hdfs/localhost"))
        return {
            "dfs.namenode.kerberos.principal": f"hdfs/_HOST@{REALM}",
            "dfs.namenode.keytab.file": keytab,
            "dfs.datanode.kerberos.principal": f"hdfs/localhost@{REALM}",
            "dfs.datanode.keytab.file": keytab,
            "dfs.web.authentication.kerberos.principal": f"HTTP/localhost@{REALM}",
            "dfs.web.authentication.kerberos.keytab": str(self.keytab("HTTP/localhost")),
            "dfs.block.access.token.enable": "true",
            # A DataNode otherwise wants a privileged port, or HTTPS for its web pages.
            "ignore.secure.ports.for.testing": "true",
            "hadoop.proxyuser.hive.hosts": "*",
            "hadoop.proxyuser.hive.users": "*",
        }

    def hive_site(self) -> dict[str, str]:
        return {
            "hive.metastore.sasl.enabled": "true",
            "hive.metastore.kerberos.principal": f"hive/_HOST@{REALM}",
            "hive.metastore.kerberos.keytab.file": str(self.keytab("hive/localhost")),
        }


@contextmanager
def kdc(home: Path) -> Iterator[Kdc]:
    """It allows ten seconds of clock skew, so a ticket that has expired soon stops working. Its
    clients do not correct for the KDC's time, as they otherwise would."""
    require_loopback_only()
    port = free_port()
    (home / "krb5.conf").write_text(f"""
[libdefaults]
default_realm = {REALM}
dns_lookup_kdc = false
dns_canonicalize_hostname = false
qualify_shortname = ""
udp_preference_limit = 1
clockskew = 10
kdc_timesync = 0
[realms]
{REALM} = {{
  kdc = 127.0.0.1:{port}
  kdc_listen = 127.0.0.1:{port}
  kdc_tcp_listen = 127.0.0.1:{port}
  database_name = {home}/principals
  key_stash_file = {home}/stash
  max_renewable_life = 1d
  default_principal_flags = +preauth
}}
[logging]
kdc = FILE:{home}/requests.log
""")
    realm = Kdc(home)
    realm.run("kdb5_util", "create", "-s", "-P", "only-for-tests")
    variables = [f"{name}={value}" for name, value in realm.env.items()]
    with running("kdc", ["env", *variables, "krb5kdc", "-n"], home) as server:
        server.wait_until(lambda: listening(port))
        yield realm


@contextmanager
def key_server(realm: Kdc, home: Path) -> Iterator[str]:
    """Hadoop's KMS, which holds the keys of encryption zones. Gives its address."""
    port = free_port()
    site = {
        "hadoop.kms.http.host": "127.0.0.1",
        "hadoop.kms.http.port": str(port),
        "hadoop.kms.key.provider.uri": f"jceks://file@{home}/keys.jceks",
        "hadoop.kms.authentication.type": "kerberos",
        "hadoop.kms.authentication.kerberos.principal": f"HTTP/localhost@{REALM}",
        "hadoop.kms.authentication.kerberos.keytab": str(realm.keytab("HTTP/localhost")),
        "hadoop.kms.authentication.kerberos.name.rules": "DEFAULT",
    }
    write_site(home / "kms-site.xml", site)
    write_site(home / "core-site.xml", {})
    uses = ["MANAGEMENT", "GENERATE_EEK", "DECRYPT_EEK", "READ"]
    write_site(home / "kms-acls.xml", {f"default.key.acl.{use}": "*" for use in uses})
    flags = [realm.jvm_flag, f"-Dkms.config.dir={home}", f"-Dkms.log.dir={home}"]
    log = {
        "log4j.rootLogger": "INFO, out",
        "log4j.appender.out": "org.apache.log4j.ConsoleAppender",
    }
    log["log4j.appender.out.layout"] = "org.apache.log4j.SimpleLayout"
    flags.append(f"-Dlog4j.configuration=file:{write_properties(home / 'log4j.properties', log)}")
    main = "org.apache.hadoop.crypto.key.kms.server.KMSWebServer"
    command = java([home, installed("kms")], *flags, main, program=installed("java-8") / "bin/java")
    with running("kms", command, home) as server:
        server.wait_until(lambda: listening(port))
        yield f"kms://http@localhost:{port}/kms"


def keytool(*arguments: object) -> bytes:
    command = ["keytool", "-noprompt", "-storepass", STORE_PASSWORD, *map(str, arguments)]
    return subprocess.run(command, check=True, capture_output=True).stdout


def tls_site(home: Path) -> dict[str, str]:
    """Makes a certificate for localhost, and gives Hive's settings for serving and trusting it."""
    keys = ["-keystore", home / "keys.jks", "-storetype", "JKS", "-alias", "hive"]
    subject = ["-dname", "CN=localhost", "-ext", "SAN=dns:localhost"]
    keytool("-genkeypair", *keys, *subject, "-keyalg", "RSA", "-keypass", STORE_PASSWORD)
    keytool("-exportcert", *keys, "-file", home / "hive.der")
    for kind in ("jks", "pkcs12"):
        store = ["-keystore", home / f"trust.{kind}", "-storetype", kind]
        keytool("-importcert", *store, "-file", home / "hive.der")
    return {
        "hive.metastore.use.SSL": "true",
        "hive.metastore.keystore.path": f"{home}/keys.jks",
        "hive.metastore.keystore.password": STORE_PASSWORD,
        "hive.metastore.truststore.path": f"{home}/trust.jks",
        "hive.metastore.truststore.password": STORE_PASSWORD,
    }
