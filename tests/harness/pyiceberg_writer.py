"""Tables written by PyIceberg, with no catalog service."""

import uuid
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pyiceberg.catalog.noop import NoopCatalog
from pyiceberg.io import load_file_io
from pyiceberg.manifest import (
    DataFile,
    DataFileContent,
    FileFormat,
    ManifestContent,
    ManifestEntry,
    ManifestEntryStatus,
    ManifestWriterV2,
    write_manifest_list,
)
from pyiceberg.partitioning import UNPARTITIONED_PARTITION_SPEC, PartitionSpec
from pyiceberg.schema import Schema
from pyiceberg.serializers import FromInputFile, ToOutputFile
from pyiceberg.table import CommitTableResponse, Table
from pyiceberg.table.metadata import TableMetadata, new_table_metadata
from pyiceberg.table.snapshots import Operation, Snapshot, Summary
from pyiceberg.table.sorting import UNSORTED_SORT_ORDER
from pyiceberg.table.update import AddSnapshotUpdate, SetSnapshotRefUpdate, update_table_metadata
from pyiceberg.typedef import Record

from harness.readers import metadata_file


class PathCatalog(NoopCatalog):
    """Stores each version under the next name, which `naming` makes from its number."""

    def __init__(self, root: Path, naming: str = "v{}.metadata.json", version: int = 0) -> None:
        super().__init__("path")
        self.root, self.naming, self.version = root, naming, version

    def store(self, metadata: TableMetadata) -> str:
        self.version += 1
        location = f"{self.root}/metadata/{self.naming.format(self.version)}"
        ToOutputFile.table_metadata(metadata, load_file_io().new_output(location))
        return location

    def commit_table(self, table: Table, requirements: Any, updates: Any) -> CommitTableResponse:
        metadata = update_table_metadata(table.metadata, updates)
        response = {"metadata": metadata, "metadata-location": self.store(metadata)}
        return CommitTableResponse.model_validate(response)


def create(
    root: Path,
    schema: Schema,
    spec: PartitionSpec = UNPARTITIONED_PARTITION_SPEC,
    naming: str = "v{}.metadata.json",
    version: int = 2,
) -> Table:
    properties = {"format-version": str(version)}
    metadata = new_table_metadata(schema, spec, UNSORTED_SORT_ORDER, f"file://{root}", properties)
    catalog = PathCatalog(root, naming)
    return Table(("t",), metadata, catalog.store(metadata), load_file_io(), catalog)


def load(root: Path) -> Table:
    """A table in the Hadoop layout, whoever wrote it last."""
    location, io = metadata_file(root), load_file_io()
    catalog = PathCatalog(root, version=int(Path(location).name.split(".")[0][1:]))
    return Table(
        ("t",), FromInputFile.table_metadata(io.new_input(location)), location, io, catalog
    )


def append(table: Table, rows: list[dict[str, Any]], branch: str = "main") -> None:
    table.append(pa.Table.from_pylist(rows, table.schema().as_arrow()), branch=branch)


class _DeleteManifestWriter(ManifestWriterV2):
    def content(self) -> ManifestContent:
        return ManifestContent.DELETES

    @property
    def _meta(self) -> dict[str, str]:
        return super()._meta | {"content": "deletes"}


def add_deletes(table: Table, rows: pa.Table, equality_ids: list[int] | None = None) -> None:
    """Commits a delete file to an unpartitioned table, which PyIceberg has no call for."""
    name, parent = uuid.uuid4(), table.current_snapshot()
    assert parent
    root = table.location().removeprefix("file://")
    path, listing = f"{root}/data/{name}.parquet", f"{root}/metadata/snap-{name}.avro"
    pq.write_table(rows, path)
    kind = DataFileContent.EQUALITY_DELETES if equality_ids else DataFileContent.POSITION_DELETES
    file = DataFile.from_args(
        content=kind,
        file_path=path,
        file_format=FileFormat.PARQUET,
        partition=Record(),
        record_count=len(rows),
        file_size_in_bytes=Path(path).stat().st_size,
        equality_ids=equality_ids,
    )
    snapshot_id, sequence = table.metadata.new_snapshot_id(), table.metadata.next_sequence_number()
    output = table.io.new_output(f"{root}/metadata/{name}-m0.avro")
    with _DeleteManifestWriter(table.spec(), table.schema(), output, snapshot_id, "null") as writer:
        writer.add(ManifestEntry.from_args(status=ManifestEntryStatus.ADDED, data_file=file))
    output = table.io.new_output(listing)
    with write_manifest_list(2, output, snapshot_id, parent.snapshot_id, sequence, "null") as out:
        out.add_manifests([writer.to_manifest_file(), *parent.manifests(table.io)])
    snapshot = Snapshot.model_validate(
        {
            "snapshot-id": snapshot_id,
            "parent-snapshot-id": parent.snapshot_id,
            "sequence-number": sequence,
            "manifest-list": listing,
            "summary": Summary(Operation.DELETE),
            "schema-id": table.schema().schema_id,
        }
    )
    main = {"ref-name": "main", "type": "branch", "snapshot-id": snapshot_id}
    make_current = SetSnapshotRefUpdate.model_validate(main)
    table._do_commit((AddSnapshotUpdate(snapshot=snapshot), make_current), ())
