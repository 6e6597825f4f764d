"""One short turn each for Spark and tarnfs on a Hudi table with a metadata table. CI runs this."""

import pyarrow.parquet as pq
from harness.ledger import Ledger
from harness.readers import rows

from engines.hudi_jobs import check_snapshot, job
from engines.worker import spark_worker, values


def test_spark_and_tarnfs_each_read_what_the_other_wrote(tarnfs, warehouse, tmp_path):
    path, ledger = warehouse / "t", Ledger(1)
    with spark_worker(tmp_path, "hudi-0", zone="America/Chicago") as spark:
        spark.write(path, values(ledger.upserts(20)), job())
        tarnfs("adopt", path, "--lock", "sole")
        mounted = tarnfs.mount(warehouse, "--refresh", "0s") / "t"
        for _ in range(12):
            ledger.drop(mounted / "inbox", tmp_path)
        tarnfs("compact", path)
        ledger.drop(mounted / "inbox", tmp_path)
        check_snapshot(spark, path, ledger.rows())
        spark.write(path, values(ledger.upserts(40)), job())
        assert rows(pq.read_table(mounted / "current.parquet")) == ledger.rows()
