import hashlib
import ssl

import boto3
import pytest
from moto import mock_aws

from prefect_training.archive import BadArchive, Limits, downloads, sources, unarchive
from prefect_training.errors import InvalidInput, TransientError
from tests.archive.making import contents, pack, random_files, tool
from tests.archive.web import website

FILES = random_files(30, 100_000)


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(downloads, "PAUSES", (0, 0))
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def data(tmp_path):
    return pack(tmp_path / "a.zip", FILES).read_bytes()


@pytest.fixture
def site(data):
    with website() as site:
        site.files["/a.zip"] = data
        yield site


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def test_a_download_resumes_for_as_long_as_it_gets_further(site, data, out):
    site.drops = [1000] * 5
    unarchive(f"{site.url}/a.zip", out, sha256=hashlib.sha256(data).hexdigest())
    assert contents(out) == FILES
    assert unarchive(f"{site.url}/a.zip", out).action == "unchanged"
    assert site.starts == [0, 1000, 2000, 3000, 4000, 5000]
    assert not list((out / ".unarchive/downloads").rglob("*"))


@pytest.mark.parametrize("changed", [False, True])
def test_a_later_call_resumes_unless_the_file_changed(changed, site, tmp_path, out):
    site.drops = [5000, 0, 0]
    with pytest.raises(TransientError, match="closed after 5,000 of"):
        unarchive(f"{site.url}/a.zip", out)
    files = random_files(30, 100_000, seed=1) if changed else FILES
    site.files["/a.zip"] = pack(tmp_path / "a.zip", files).read_bytes()
    assert contents(unarchive(f"{site.url}/a.zip", out).path) == files
    assert site.starts[-1] == (0 if changed else 5000)


def test_only_the_corrupt_archive_is_downloaded_again(site, data, tmp_path, out):
    urls = [f"{site.url}/a.zip", f"{site.url}/b.zip"]
    site.files["/b.zip"] = data[:-50]
    with pytest.raises(BadArchive, match=r"b\.zip is cut short"):
        unarchive(urls, out)
    assert [path.read_bytes() for path in out.glob(".unarchive/downloads/*/*")] == [data]
    site.files["/b.zip"] = pack(tmp_path / "b.zip", {"new": b"1"}).read_bytes()
    assert contents(unarchive(urls, out).path) == FILES | {"new": b"1"}
    assert site.starts == [0, 0, 0]


def test_raising_a_limit_costs_no_second_download(site, out):
    with pytest.raises(BadArchive, match="max_members"):
        unarchive(f"{site.url}/a.zip", out, limits=Limits(max_members=1))
    assert contents(unarchive(f"{site.url}/a.zip", out).path) == FILES
    assert site.starts == [0]


def test_parts_on_a_server_are_one_archive(site, data, out):
    site.files |= {"/b.zip.001": data[:1000], "/b.zip.002": data[1000:]}
    assert contents(unarchive([f"{site.url}/b.zip.002", f"{site.url}/b.zip.001"], out).path) == FILES


def test_a_server_without_ranges_starts_again(site, out):
    site.ranges, site.drops = False, [1000]
    assert contents(unarchive(f"{site.url}/a.zip", out).path) == FILES


def test_a_new_version_on_the_server_is_noticed(site, tmp_path, out):
    unarchive(f"{site.url}/a.zip", out)
    site.files["/a.zip"] = pack(tmp_path / "b.zip", {"new": b"1"}).read_bytes()
    assert contents(unarchive(f"{site.url}/a.zip", out).path) == {"new": b"1"}


def test_a_whole_data_set_needs_no_server_and_a_damaged_one_does(site, out):
    unarchive(f"{site.url}/a.zip", out)
    site.status = 503
    assert "did not answer" in unarchive(f"{site.url}/a.zip", out).warnings[0]
    (out / "set/0/0.jpg").unlink()
    with pytest.raises(TransientError, match="503"):
        unarchive(f"{site.url}/a.zip", out)


@pytest.mark.parametrize(("damaged", "transfers"), [(False, 1), (True, 2)])
def test_after_a_wrong_checksum_only_a_damaged_download_is_repeated(site, data, out, damaged, transfers):
    with pytest.raises(BadArchive, match="has the SHA-256"):
        unarchive(f"{site.url}/a.zip", out, sha256="0" * 64)
    assert not contents(out)
    if damaged:
        (kept,) = (out / ".unarchive/downloads").rglob("*-*")
        kept.write_bytes(data[::-1])
    unarchive(f"{site.url}/a.zip", out, sha256=hashlib.sha256(data).hexdigest())
    assert contents(out) == FILES
    assert site.starts == [0] * transfers


def test_a_checksum_that_stays_wrong_costs_one_download_a_call(site, out):
    for calls in (1, 2):
        with pytest.raises(BadArchive, match="has the SHA-256"):
            unarchive(f"{site.url}/a.zip", out, sha256="0" * 64)
        assert site.starts == [0] * calls


def test_passwords_and_signatures_are_sent_but_never_shown_or_stored(site, out):
    url = site.url.replace("//", "//me:hush@")
    unarchive(f"{url}/a.zip?signature=hush", out)
    assert set(site.logins) == {"Basic bWU6aHVzaA=="}
    assert b"hush" not in b"".join(contents(out / ".unarchive").values())
    with pytest.raises(InvalidInput, match="404") as caught:
        unarchive(f"{url}/no such.zip?signature=hush", out)
    assert "hush" not in str(caught.value)


def test_https_needs_a_trusted_certificate(data, tmp_path, out, monkeypatch):
    key, certificate = tmp_path / "key", tmp_path / "certificate"
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=test"
    tool(
        "openssl",
        *request.split(),
        "-addext",
        "subjectAltName=IP:127.0.0.1",
        "-keyout",
        key,
        "-out",
        certificate,
    )
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with website(tls) as site:
        site.files["/a.zip"] = data
        with pytest.raises(InvalidInput, match="not trusted"):
            unarchive(f"{site.url}/a.zip", out)
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        assert contents(unarchive(f"{site.url}/a.zip", out).path) == FILES


def test_an_official_name_stands_for_its_zips(site, tmp_path, out, monkeypatch):
    urls = [url.replace(sources.COCO, site.url) for url in sources.OFFICIAL["coco2017"]]
    monkeypatch.setitem(sources.OFFICIAL, "coco2017", urls)
    for path in ("/zips/train2017", "/zips/val2017", "/annotations/annotations_trainval2017"):
        site.files[f"{path}.zip"] = pack(tmp_path / "part.zip", {path[1:]: b"1"}).read_bytes()
    assert unarchive("coco2017", out).files == 3


@pytest.fixture
def s3(data, monkeypatch):
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    with mock_aws():
        client = boto3.client("s3", region_name="us-east-1")
        client.create_bucket(Bucket="bucket")
        client.put_object(Bucket="bucket", Key="coco/a.zip", Body=data)
        yield client


def test_parts_under_an_s3_prefix_are_one_archive(s3, data, out):
    bucket = s3.list_buckets()["Buckets"][0]["Name"]
    for suffix, part in (("aa", data[:1000]), ("ab", data[1000:])):
        s3.put_object(Bucket=bucket, Key=f"parts/b.zip.{suffix}", Body=part)
    assert contents(unarchive(f"s3://{bucket}/parts/", out, s3_client=s3).path) == FILES


def test_an_s3_download_resumes(s3, out):
    def interrupt(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        unarchive("s3://bucket/coco/a.zip", out, progress=interrupt)
    asked = []
    s3.meta.events.register(
        "provide-client-params.s3.GetObject", lambda params, **_: asked.append(params["Range"])
    )
    assert contents(unarchive("s3://bucket/coco/a.zip", out, s3_client=s3).path) == FILES
    assert asked == ["bytes=1048576-"]


@pytest.mark.parametrize("uri", ["s3://bucket/coco", "s3://bucket/coco/"])
def test_an_s3_prefix_is_a_folder_of_archives(uri, s3, tmp_path, out):
    unarchive(uri, out)
    s3.put_object(Bucket="bucket", Key="coco/b.tar", Body=pack(tmp_path / "b.tar", {"b": b"1"}).read_bytes())
    assert contents(unarchive(uri, out).path) == FILES | {"b": b"1"}


@pytest.mark.parametrize(
    ("uri", "words"),
    [("s3://bucket/no.zip", "404"), ("s3://nowhere/x/", "404"), ("s3://bucket/x/", "holds no archive")],
)
def test_what_s3_lacks_is_named(uri, words, s3, out):
    with pytest.raises(InvalidInput, match=words):
        unarchive(uri, out)
