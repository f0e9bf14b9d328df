"""Fetch a large file over a connection that may fail, stall or break off."""

import shutil
import tempfile
from pathlib import Path
from typing import IO

import requests
from requests.adapters import HTTPAdapter, Retry
from tqdm import tqdm

from support import storage
from support.errors import Refusal

PATIENCE = 30  # seconds of silence after which a connection has failed
RETRY = Retry(5, connect=2, backoff_factor=1, status_forcelist=[408, 429, 500, 502, 503, 504])
BREAKS = 5  # transfers that may break off without getting any further


def fetch_rest(session: requests.Session, url: str, file: IO[bytes]) -> Exception | None:
    """Add what the file still lacks. Gives the error, if the transfer breaks off."""
    headers = {"Range": f"bytes={file.tell()}-", "Accept-Encoding": "identity"}
    with session.get(url, headers=headers, stream=True, timeout=PATIENCE) as response:
        response.raise_for_status()
        if response.status_code != requests.codes.partial_content:  # it sends the whole again
            file.seek(0)
        size = file.tell() + int(response.headers.get("Content-Length", 0))
        with tqdm(total=size, initial=file.tell(), unit="B", unit_scale=True, disable=None) as bar:
            try:
                for block in response.iter_content(2**16):
                    bar.update(file.write(block))
            except requests.RequestException as error:
                return error
    return None


def fetch(url: str, file: IO[bytes]) -> None:
    with requests.Session() as session:
        for scheme in "http://", "https://":
            session.mount(scheme, HTTPAdapter(max_retries=RETRY))
        furthest = breaks = 0
        while error := fetch_rest(session, url, file):
            breaks += file.tell() <= furthest
            furthest = max(furthest, file.tell())
            if breaks == BREAKS:
                raise error


def download(url: str, checksum: str, path: Path) -> None:
    print(f"downloading {url}", flush=True)
    path.parent.mkdir(parents=True, exist_ok=True)
    # The file has no name until it is whole, so not even a kill leaves a part of it.
    with tempfile.TemporaryFile(dir=path.parent) as file:
        try:
            fetch(url, file)
            file.seek(0)
            if storage.md5_of(file) != checksum:
                raise OSError("another file arrived")
        except OSError as error:  # those of requests too
            raise Refusal(
                f"the download failed ({error}): try again, fetch {url} (MD5 {checksum}) and save "
                f"it as {path}, or try the dataset digits, which needs no download"
            ) from error
        file.seek(0)
        with storage.atomic(path) as target:
            shutil.copyfileobj(file, target)
