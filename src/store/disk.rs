//! Steps that all of the store's kinds of file need.

use std::fs::File;
use std::io;
use std::path::Path;

/// Makes the names that lead from `root` to a new file last.
pub(super) fn sync_names(root: &Path, path: &Path) -> io::Result<()> {
    path.ancestors()
        .skip(1)
        .take_while(|folder| folder.starts_with(root))
        .try_for_each(|folder| File::open(folder)?.sync_all())
}

pub(super) fn unless_gone<T: Default>(result: io::Result<T>) -> io::Result<T> {
    result.or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(T::default()) } else { Err(error) })
}
