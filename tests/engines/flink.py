"""Flink in one process."""

import subprocess
from pathlib import Path

from engines.install import installed
from engines.process import SOURCES, java


def command(classes: Path, *arguments: object, is_tuned: bool = False) -> list[str]:
    """Runs a job, whose classes are compiled into a directory so that its tasks can find them.
    A job that `is_tuned` gets the optimising compiler and memory to spare, for a benchmark."""
    jars = installed("flink")
    if not list(classes.glob("*.class")):
        classes.mkdir(exist_ok=True)
        compiler = ["javac", "-proc:none", "-cp", f"{jars}/*", "-d", str(classes)]
        subprocess.run([*compiler, *SOURCES.glob("Flink*.java")], check=True)
    options = ["-Dorg.slf4j.simpleLogger.defaultLogLevel=warn", f"-Djava.io.tmpdir={classes}"]
    # Kryo reflects on these, and Flink's own start scripts open them too.
    for package in ("lang", "util", "nio", "util.concurrent", "util.concurrent.atomic"):
        options.append(f"--add-opens=java.base/java.{package}=ALL-UNNAMED")
    options += ["-XX:TieredStopAtLevel=4", "-Xms4g", "-Xmx8g"] * is_tuned
    return java([classes, jars], *options, *arguments)
