"""A FileIO for PyIceberg that keeps a key's doubled slashes, as Java's S3FileIO does.

PyIceberg's own goes through Arrow, which refuses them.
"""

import io
from typing import Any

from pyiceberg.io import FileIO, InputFile, OutputFile

from engines.clouds import aws_client


class LiteralFile(InputFile, OutputFile):
    def __init__(self, s3: Any, location: str) -> None:
        super().__init__(location)
        self.s3 = s3
        self.address = dict(zip(["Bucket", "Key"], location[5:].split("/", 1), strict=True))

    def __len__(self) -> int:
        return int(self.s3.head_object(**self.address)["ContentLength"])

    def exists(self) -> bool:
        return len(self) >= 0

    def to_input_file(self) -> InputFile:
        return self

    def open(self, seekable: bool = True) -> Any:
        return io.BytesIO(self.s3.get_object(**self.address)["Body"].read())

    def create(self, overwrite: bool = False) -> Any:
        s3, address = self.s3, self.address

        class Upload(io.BytesIO):
            def close(self) -> None:
                if not self.closed:
                    s3.put_object(Body=self.getvalue(), **address)
                super().close()

        return Upload()


class LiteralKeys(FileIO):
    def new_input(self, location: str) -> LiteralFile:
        return LiteralFile(aws_client("s3", self.properties["s3.endpoint"]), location)

    new_output = new_input

    def delete(self, location: str | InputFile | OutputFile) -> None:
        file = self.new_input(location if isinstance(location, str) else location.location)
        file.s3.delete_object(**file.address)
