"""The Hugging Face Hub: repos with branches, LFS and Xet, tokens, paging, and the dataset server's /size."""

import base64
import hashlib
import json
import os
import re
import string
import time
from dataclasses import dataclass, field
from datetime import UTC, datetime
from urllib.parse import parse_qs, quote, urlencode, urlsplit

import yaml
from pathspec import GitIgnoreSpec

from tests.support.servers.base import Refusal, Reply, Server, ranged, route
from tests.support.servers.hub_limits import Limits
from tests.support.servers.xet import XetRoutes

REPO = "([^/]+/[^/]+)"
API = f"/api/datasets/{REPO}"
SIGNATURE = "Signature=signed-secret"
LICENSES = ("apache-2.0", "mit", "cc0-1.0", "cc-by-4.0", "cc-by-sa-4.0", "other")  # the real list is longer


@dataclass(frozen=True)
class File:
    data: bytes
    oid: str
    sha256: str | None  # of an LFS file

    @classmethod
    def of(cls, data, lfs):
        sha256 = hashlib.sha256(data).hexdigest() if lfs else None
        blob = f"oid sha256:{sha256}\nsize {len(data)}\n".encode() if lfs else data
        return cls(data, hashlib.sha1(b"blob %d\0%s" % (len(blob), blob)).hexdigest(), sha256)


@dataclass
class Repo:
    private: bool
    gated: bool = False
    id_digits: int = 40  # of a commit; the Hub also has repos with 64
    commits: dict = field(default_factory=dict)  # from a commit's id to its files
    branches: dict = field(default_factory=dict)
    tags: dict = field(default_factory=dict)
    other_refs: dict = field(default_factory=dict)  # by their full names, such as refs/pr/3
    log: list = field(default_factory=list)  # the branch of each commit
    lfs: dict = field(default_factory=dict)
    destroyed: set = field(default_factory=set)  # the SHA-256 of LFS files that commits may still point to
    origins: dict = field(default_factory=dict)  # from a commit's id to its parent and its time

    def files(self, branch="main"):
        return self.commits[self.branches[branch]]

    def add_commit(self, branch, files):
        sha = os.urandom(self.id_digits // 2).hex()
        self.origins[sha] = (self.branches.get(branch), datetime.now(UTC))
        self.commits[sha], self.branches[branch] = files, sha
        self.log.append(branch)
        return sha

    def squash(self):
        """As `super_squash_history` does: main becomes one commit. Others last if a branch or a tag leads to them."""
        files = self.commits[self.branches.pop("main")]
        before, kept = self._objects(), set()
        for sha in (*self.branches.values(), *self.tags.values(), *self.other_refs.values()):
            while sha:
                kept.add(sha)
                sha = self.origins[sha][0]
        self.commits = {sha: self.commits[sha] for sha in kept}
        self.add_commit("main", files)
        self.lfs = {oid: file for oid, file in self.lfs.items() if oid not in before - self._objects()}

    def _objects(self):
        return {file.sha256 for files in self.commits.values() for file in files.values()}


def check_ref_name(name, others):
    """The rules of git-check-ref-format(1). And a ref is a file, so it cannot also be a folder of refs."""
    has_bad_part = any(not part or part.startswith(".") or part.endswith(".lock") for part in name.split("/"))
    if has_bad_part or name.endswith(".") or re.search(r"\.\.|@\{|[\0- \x7f~^:?*[\\]", name):
        raise Refusal(400, f"'{name}' is not a valid name")
    for other in others:
        if f"{name}/".startswith(f"{other}/") or other.startswith(f"{name}/"):
            raise Refusal(400, f"'{other}' exists; cannot create '{name}'")


def is_lfs(path, size):
    return path.endswith((".parquet", ".npy", ".arrow", ".gz")) or size > 10_000_000


class HubServer(Server, XetRoutes):
    WRITE_TOKEN, READ_TOKEN = "hf_writeTokenOfTheTestServer", "hf_readTokenOfTheTestServer"

    def reset(self):
        self.clock = 0  # seconds, by which signed addresses expire
        super().reset()
        self.repos, self.sizes = {}, {}
        self.limits = Limits()
        self.storage_is_full = self.egress_is_spent = False
        self.id_digits = 40  # for new repos
        self.losing = None  # a pattern: a commit to main is acknowledged, but made without the files that match

    def admitted(self, request):
        return self.limits.applied(request)

    def keep_file(self, repo_name, data):
        file = File.of(data, lfs=True)
        self.repos[repo_name].lfs[file.sha256] = file

    def _check_storage(self):
        if self.storage_is_full:
            raise Refusal(403, "Private repository storage limit reached, please upgrade your plan.")

    def refusal(self, error):
        in_ascii = quote(error.message, safe=f" {string.punctuation}")  # a header cannot carry every path
        return Reply(error.status, {"error": error.message}, {"X-Error-Message": in_ascii, **error.headers})

    def put(self, name, files, private=False, has_lfs=True):
        """Commit to main as somebody else would; None deletes."""
        repo = self.repos.get(name) or self._new_repo(name, private)
        changed = {
            path: data is not None and File.of(data, has_lfs and is_lfs(path, len(data)))
            for path, data in files.items()
        }
        repo.lfs |= {file.sha256: file for file in changed.values() if file and file.sha256}
        repo.add_commit("main", {path: file for path, file in (repo.files() | changed).items() if file})

    def _new_repo(self, name, private):
        self.repos[name] = repo = Repo(private, id_digits=self.id_digits)
        repo.add_commit("main", {".gitattributes": File.of(b"*.parquet filter=lfs diff=lfs merge=lfs -text\n", False)})
        return repo

    def _token(self, request):
        token = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if token not in ("", self.WRITE_TOKEN, self.READ_TOKEN):
            raise Refusal(401, "Invalid credentials in Authorization header")
        return token

    def _repo(self, request, name, writing=False):
        token, repo = self._token(request), self.repos.get(name)
        if not token and (writing or not repo or repo.private):
            raise Refusal(401, "Invalid username or password.")
        if not repo:
            raise Refusal(404, "Repository not found", X_Error_Code="RepoNotFound")
        if repo.gated:
            raise Refusal(403, "Access to this repo is restricted.", X_Error_Code="GatedRepo")
        if writing and token != self.WRITE_TOKEN:
            raise Refusal(403, "Forbidden: you must use a write token to upload to a repository.")
        return repo

    def _revision(self, request, name, revision, writing=False):
        repo = self._repo(request, name, writing)
        if (sha := (repo.other_refs | repo.tags | repo.branches).get(revision, revision)) not in repo.commits:
            raise Refusal(404, f"Invalid rev id: {revision}", X_Error_Code="RevisionNotFound")
        return sha, repo.commits[sha]

    @staticmethod
    def _describe(path, file):
        if file is None:
            return {"type": "directory", "path": path, "oid": hashlib.sha1(path.encode()).hexdigest(), "size": 0}
        lfs = {"lfs": {"oid": file.sha256, "size": len(file.data), "pointerSize": 130}} if file.sha256 else {}
        return {"type": "file", "path": path, "oid": file.oid, "size": len(file.data), **lfs}

    @route("POST", "/api/repos/create")
    def create(self, request):
        asked, token = request.json(), self._token(request)
        if token != self.WRITE_TOKEN:
            raise Refusal(403 if token else 401, "You don't have the rights to create a dataset under this namespace")
        url = f"{self.url}/datasets/{(name := asked['organization'] + '/' + asked['name'])}"
        if name in self.repos:
            return Reply(409, {"error": "You already created this dataset repo", "url": url})
        self._new_repo(name, asked.get("visibility") == "private")
        return {"url": url}

    @route("GET", f"{API}/auth-check(/write)?")
    def auth_check(self, request, name, write):
        self._repo(request, name, bool(write))
        return b"OK"

    @route("GET", f"{API}(?:/revision/([^/]+))?")
    def info(self, request, name, revision):
        sha, files = self._revision(request, name, revision or "main")
        more = {"private": self.repos[name].private, "sha": sha}
        more["siblings"] = [{"rfilename": path} for path in sorted(files)]
        asked = [request.query["expand"]] if "expand" in request.query else more
        return {"id": name} | {key: value for key, value in more.items() if key in asked}

    @route("GET", f"{API}/refs")
    def refs(self, request, name):
        def listed(kind, refs):
            return [{"name": ref, "ref": f"refs/{kind}/{ref}", "targetCommit": sha} for ref, sha in refs.items()]

        repo = self._repo(request, name)
        # The target of an annotated tag is the tag object, which is no revision.
        objects = {tag: hashlib.sha1(f"tag {tag} {sha}".encode()).hexdigest() for tag, sha in repo.tags.items()}
        return {"branches": listed("heads", repo.branches), "tags": listed("tags", objects), "converts": []}

    @route("POST DELETE", f"{API}/tag/(.+)")
    def tag(self, request, name, revision):
        repo, sha = self.repos.get(name), self._revision(request, name, revision, writing=True)[0]
        if request.method == "DELETE":
            del repo.tags[revision]
        elif request.json()["tag"] in repo.tags:
            raise Refusal(409, "Tag reference exists already")
        else:
            check_ref_name(request.json()["tag"], repo.tags)
            repo.tags[request.json()["tag"]] = sha
        return {}

    @route("POST", f"{API}/super-squash/main")
    def super_squash(self, request, name):
        self._repo(request, name, writing=True).squash()
        return {}

    @route("GET", f"{API}/lfs-files")
    def lfs_files(self, request, name):
        repo = self._repo(request, name, writing=True)
        named = {file.sha256: (path, file) for files in repo.commits.values() for path, file in files.items()}
        time = "2026-01-05T00:00:00.000Z"
        return [
            {"fileOid": sha256, "filename": path, "oid": file.oid, "pushedAt": time, "size": len(file.data)}
            for sha256, (path, file) in named.items()
            if sha256 in repo.lfs
        ]

    @route("POST", f"{API}/lfs-files/batch")
    def destroy(self, request, name):
        repo, asked = self._repo(request, name, writing=True), request.json()["deletions"]
        if asked["rewriteHistory"]:
            raise Refusal(501, "Rewriting the history is not imitated.")
        repo.destroyed |= set(asked["sha"])
        repo.lfs = {oid: file for oid, file in repo.lfs.items() if oid not in asked["sha"]}
        return {}

    @route("GET", f"{API}/commits/([^/]+)")
    def history(self, request, name, revision):
        sha, found = self._revision(request, name, revision)[0], []
        while sha:
            parent, made = self.repos[name].origins[sha]
            found.append({"id": sha, "title": "", "message": "", "authors": [], "date": f"{made:%FT%T}.000Z"})
            sha = parent
        return found

    @route("GET", f"{API}/tree/([^/]+)(?:/(.*))?")
    def tree(self, request, name, revision, folder):
        prefix = f"{folder.strip('/')}/" if folder else ""
        found = {
            path: file for path, file in self._revision(request, name, revision)[1].items() if path.startswith(prefix)
        }
        if folder and not found:
            raise Refusal(404, f"{folder} does not exist on {revision}", X_Error_Code="EntryNotFound")
        found |= {
            path[: slash.start()]: None
            for path in found
            for slash in re.finditer("/", path)
            if slash.start() > len(prefix)
        }
        recursive, start = request.query.get("recursive", "").lower() == "true", int(request.query.get("cursor", 0))
        paths = sorted(path for path in found if recursive or "/" not in path[len(prefix) :])
        query = urlencode({**request.query, "cursor": start + self.page_size})
        following = f"{self.url}{urlsplit(request.target).path}?{query}"
        link = {"Link": f'<{following}>; rel="next"'} if paths[start + self.page_size :] else {}
        return Reply(200, [self._describe(path, found[path]) for path in paths[start : start + self.page_size]], link)

    @route("POST", f"{API}/paths-info/([^/]+)")
    def paths_info(self, request, name, revision):
        files, wanted = self._revision(request, name, revision)[1], parse_qs(request.body.decode()).get("paths", [])
        if len(wanted) > 1000:
            raise Refusal(413, "Too many paths")
        found = [path for path in wanted if path in files or any(other.startswith(f"{path}/") for other in files)]
        return [self._describe(path, files.get(path)) for path in found]

    @route("POST", f"{API}/preupload/([^/]+)")
    def preupload(self, request, name, revision):
        files = self._revision(request, name, revision, writing=True)[1]
        # Only the .gitignore at the root counts, unless the request brings its own. It is the client that obeys.
        hosted = files[".gitignore"].data.decode() if ".gitignore" in files else ""
        ignored = GitIgnoreSpec.from_lines(request.json().get("gitIgnore", hosted).splitlines())

        def answer(path, size, sample):
            known = {"oid": files[path].sha256 or files[path].oid} if path in files else {}
            return {
                "path": path,
                "uploadMode": "lfs" if is_lfs(path, size) else "regular",
                "shouldIgnore": ignored.match_file(path),
                **known,
            }

        return {"files": [answer(**file) for file in request.json()["files"]]}

    @route("POST", rf"/datasets/{REPO}\.git/info/lfs/objects/batch")
    def lfs_batch(self, request, name):
        repo, objects = self._repo(request, name, writing=True), request.json()["objects"]
        self._check_storage()
        for item in objects:
            if item["oid"] not in repo.lfs:
                item["actions"] = {"upload": {"href": f"{self.url}/storage/{name}/{item['oid']}?{SIGNATURE}"}}
        return {"transfer": "basic", "objects": objects}

    @route("GET", f"{API}/xet-write-token/([^/]+)")
    def xet_token(self, request, name, revision):
        self._revision(request, name, revision, writing=True)
        self._check_storage()
        token = {"casUrl": f"{self.url}/cas", "accessToken": f"xet-{name}", "exp": int(time.time()) + 900}
        headers = dict(
            zip(("X-Xet-Cas-Url", "X-Xet-Access-Token", "X-Xet-Token-Expiration"), token.values(), strict=True)
        )
        return Reply(200, token, headers)

    @route("PUT", f"/storage/{REPO}/([0-9a-f]+)")
    def upload(self, request, name, oid):
        if (file := File.of(request.body, lfs=True)).sha256 != oid:
            raise Refusal(400, "The content does not match its SHA-256.")
        self.repos[name].lfs[oid] = file
        return b""

    @route("POST", "/api/validate-yaml")
    def validate_yaml(self, request):
        try:
            match = re.match(r"\s*---\r?\n(.*?)\r?\n---\r?\n", request.json()["content"], re.DOTALL)
            keys = yaml.safe_load(match[1]) if match else {}
            assert keys.get("license", "other") in LICENSES, f'"license" must be one of [{", ".join(LICENSES)}]'
            for config in keys.get("configs", []):
                assert all(re.fullmatch(r"\w+(\.\w+)*", entry["split"]) for entry in config["data_files"])
        except (yaml.YAMLError, AssertionError, TypeError) as error:
            return Reply(400, {"errors": [{"message": repr(error)}], "warnings": []})
        return {"errors": [], "warnings": []}

    @route("POST", f"{API}/commit/([^/]+)")
    def commit(self, request, name, branch):
        sha, files = self._revision(request, name, branch, writing=True)
        repo, files, (header, *lines) = self.repos[name], dict(files), map(json.loads, request.body.splitlines())
        if not sha.startswith(header["value"].get("parentCommit", sha)):
            raise Refusal(412, "A commit has happened since. Please refresh and try again.")
        for line in lines:
            value, path = line["value"], line["value"]["path"]
            if self.losing and branch == "main" and re.search(self.losing, path):
                continue
            if line["key"] == "file":
                files[path] = File.of(base64.b64decode(value["content"]), lfs=False)
            elif line["key"] == "lfsFile":
                if not (file := repo.lfs.get(value["oid"])):
                    raise Refusal(
                        400, "Your push was rejected because an LFS pointer pointed to a file that does not exist."
                    )
                cut = self.truncating and re.search(self.truncating, path)
                files[path] = File.of(file.data[: len(file.data) // 2], lfs=True) if cut else file
            elif not files.pop(path, None):
                raise Refusal(404, "A file with this name doesn't exist", X_Error_Code="EntryNotFound")
        sha = repo.add_commit(branch, files)
        return {"success": True, "commitOid": sha, "commitUrl": f"{self.url}/datasets/{name}/commit/{sha}"}

    @route("POST DELETE", f"{API}/branch/([^/]+)")
    def branch(self, request, name, branch):
        repo = self._repo(request, name, writing=True)
        if request.method == "DELETE":
            self._revision(request, name, branch)
            del repo.branches[branch]
        elif branch in repo.branches:
            raise Refusal(409, f"Reference refs/heads/{branch} already exists")
        else:
            check_ref_name(branch, repo.branches)
            repo.branches[branch] = self._revision(request, name, request.json().get("startingPoint", "main"))[0]
        return {}

    @route("GET HEAD", f"(?:/datasets)?/{REPO}/resolve/([^/]+)/(.+)")
    def resolve(self, request, name, revision, path):
        sha, files = self._revision(request, name, revision)
        if not (file := files.get(path)):
            raise Refusal(404, "Entry not found", X_Error_Code="EntryNotFound", X_Repo_Commit=sha)
        headers = {"ETag": f'"{file.oid}"', "X-Repo-Commit": sha}
        if not file.sha256:
            return ranged(request, file.data, headers)
        if self.egress_is_spent:
            raise Refusal(402, "This account has reached its limit.", X_Error_Code="EgressLimitReached")
        # An LFS file is served by another host, to which clients do not send their token.
        location = f"{self.url.replace('127.0.0.1', 'localhost')}/storage/{name}/{file.sha256}?{SIGNATURE}"
        location += f"&Expires={self.clock + 3600}"
        if file.sha256 not in self.repos[name].destroyed:
            self.repos[name].lfs.setdefault(file.sha256, file)
        return Reply(
            302,
            b"",
            {**headers, "Location": location, "X-Linked-Etag": f'"{file.sha256}"', "X-Linked-Size": len(file.data)},
        )

    @route("GET HEAD", f"/storage/{REPO}/([0-9a-f]+)")
    def download(self, request, name, oid):
        if int(request.query["Expires"]) <= self.clock or "Authorization" in request.headers:
            raise Refusal(403, "Access denied")
        if oid not in self.repos[name].lfs:
            raise Refusal(404, "No such key")
        return ranged(request, self.repos[name].lfs[oid].data, {"ETag": f'"{oid}"'})

    @route("GET", "/size")
    def size(self, request):
        if not (answer := self.sizes.get(request.query["dataset"])):
            raise Refusal(500, "The server is busier than usual and the response is not ready yet.")
        splits = [
            split for split in answer["splits"] if request.query.get("config", split["config"]) == split["config"]
        ]
        return {"size": {"splits": splits}, "pending": [], "failed": [], "partial": answer.get("partial", False)}
