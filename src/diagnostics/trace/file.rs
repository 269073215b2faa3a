//! The file that a trace is written to, again and again.

use std::fs::{self, File};
use std::io::{self, BufWriter, Seek, Write as _};
use std::path::{Path, PathBuf};

pub(super) struct TraceOutput {
    /// The file as it was made. A pipe or a device is only ever written through this.
    first: File,
    /// For a regular file, its path with links followed, which no change of directory affects.
    regular: Option<PathBuf>,
    /// Whether the file holds a whole trace, which a later write must not spoil.
    is_whole: bool,
}

type WriteFn<'a> = dyn Fn(&mut BufWriter<&File>) -> io::Result<()> + 'a;

impl TraceOutput {
    pub(super) fn create(path: &Path) -> io::Result<Self> {
        let first = File::create(path)?;
        let regular = first.metadata()?.is_file().then(|| path.canonicalize().ok()).flatten();
        Ok(Self { first, regular, is_whole: false })
    }

    pub(super) fn replace(&mut self, write: &WriteFn) -> io::Result<()> {
        use io::ErrorKind::{PermissionDenied, ReadOnlyFilesystem, ResourceBusy};
        match self.regular.as_ref().filter(|_| self.is_whole) {
            Some(path) => match self.write_beside(path, write) {
                // The user may write the file but not its folder, or it is mounted by itself.
                Err(error)
                    if matches!(
                        error.kind(),
                        PermissionDenied | ReadOnlyFilesystem | ResourceBusy
                    ) =>
                {
                    write_to(&File::create(path)?, write)
                }
                written => written,
            },
            None => {
                if self.first.metadata()?.is_file() {
                    self.first.set_len(0)?;
                    self.first.rewind()?;
                }
                write_to(&self.first, write).inspect(|()| self.is_whole = true)
            }
        }
    }

    /// Writes another file, and gives it the trace's name only once it is whole.
    fn write_beside(&self, path: &Path, write: &WriteFn) -> io::Result<()> {
        let mut partial = path.to_owned().into_os_string();
        partial.push(".partial");
        // An earlier process may have been killed at this point.
        drop(fs::remove_file(&partial));
        let file = File::create_new(&partial)?;
        let replaced = (file.set_permissions(self.first.metadata()?.permissions()))
            .and_then(|()| write_to(&file, write))
            .and_then(|()| fs::rename(&partial, path));
        replaced.inspect_err(|_| drop(fs::remove_file(&partial)))
    }
}

fn write_to(file: &File, write: &WriteFn) -> io::Result<()> {
    let mut out = BufWriter::with_capacity(1 << 16, file);
    write(&mut out).and_then(|()| out.flush())
}
