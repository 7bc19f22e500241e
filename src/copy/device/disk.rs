//! Compiled kernels on disk. The cache only saves time, so whatever goes wrong with it is a miss.
//!
//! An entry appears by a rename and is checked when read, so processes need no locks, even on a shared file system.
//! An entry is code, and anyone can compute its checksum, so only files that no other user could have written are read.

use std::fs::{self, File};
use std::hash::{BuildHasher, DefaultHasher, Hash, Hasher, RandomState};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use rustix::process::geteuid;

use crate::config::settings;
use crate::cuda::{compile, nvrtc_version};
use crate::error::Result;

/// How many entries are kept. The least recently used goes first.
const KEPT: usize = 512;
const PREFIX: &str = "copy-";
const WRITABLE_BY_OTHERS: u32 = 0o022;

/// The PTX of `source` for a compute capability.
pub(super) fn read_or_compile(source: &str, target: u32) -> Result<String> {
    let input = (nvrtc_version()?, target, source);
    let entry = settings()?.cache_dir.as_deref().map(|folder| CachedKernel::new(folder, input));
    if let Some(ptx) = entry.as_ref().and_then(CachedKernel::read) {
        return Ok(ptx);
    }
    let ptx = compile(source, target)?;
    if let Some(Err(error)) = entry.map(|entry| entry.write(&ptx)) {
        tracing::debug!(%error, "the kernel cache was not updated");
    }
    Ok(ptx)
}

/// The place of the PTX that one input compiles to.
struct CachedKernel<'a, K> {
    folder: &'a Path,
    input: K,
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

impl<'a, K: Hash> CachedKernel<'a, K> {
    fn new(folder: &'a Path, input: K) -> Self {
        CachedKernel { folder, input }
    }

    /// Users who share a folder have entries of their own.
    fn path(&self) -> PathBuf {
        self.folder.join(format!("{PREFIX}{:016x}.ptx", hash((geteuid().as_raw(), &self.input))))
    }

    /// The first line. It covers the input too, so an entry under the wrong name does not pass.
    fn checksum(&self, ptx: &str) -> String {
        format!("// checksum {:016x}\n", hash((ptx, &self.input)))
    }

    fn read(&self) -> Option<String> {
        // Opening a pipe would wait for a writer.
        let file =
            File::options().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(self.path()).ok()?;
        let facts = file.metadata().ok()?;
        if !facts.is_file() || facts.uid() != geteuid().as_raw() || facts.mode() & WRITABLE_BY_OTHERS != 0 {
            return None;
        }
        let text = io::read_to_string(&file).ok()?;
        let (checksum, ptx) = text.split_at(text.find('\n')? + 1);
        let _ = file.set_modified(SystemTime::now());
        (checksum == self.checksum(ptx)).then(|| ptx.to_owned())
    }

    fn write(&self, ptx: &str) -> io::Result<()> {
        fs::create_dir_all(self.folder)?;
        // Process numbers repeat across the nodes that share a home folder.
        let draft = self.folder.join(format!("{PREFIX}{:016x}.tmp", RandomState::new().hash_one(())));
        let mut file = File::options().write(true).create_new(true).mode(0o644).open(&draft)?;
        let written = file.write_all((self.checksum(ptx) + ptx).as_bytes());
        // A network file system shows the text to other nodes once the file is closed.
        drop(file);
        let written = written.and_then(|()| fs::rename(&draft, self.path()));
        written.inspect_err(|_| drop(fs::remove_file(&draft)))?;
        prune(self.folder)
    }
}

/// The folder is the user's choice and may hold other files, so only names of our own form are touched.
fn is_ours(name: &str) -> bool {
    let parts = name.strip_prefix(PREFIX).and_then(|rest| rest.split_once('.'));
    matches!(parts, Some((hash, "ptx" | "tmp")) if hash.len() == 16 && u64::from_str_radix(hash, 16).is_ok())
}

fn prune(folder: &Path) -> io::Result<()> {
    let files = fs::read_dir(folder)?.flatten().filter(|file| file.file_name().to_str().is_some_and(is_ours));
    let mut files: Vec<_> =
        files.filter_map(|file| Some((file.metadata().ok()?.modified().ok()?, file.path()))).collect();
    files.sort();
    // A file may be another user's, or another rank may have removed it first.
    files.iter().rev().skip(KEPT).for_each(|(_, path)| _ = fs::remove_file(path));
    Ok(())
}
