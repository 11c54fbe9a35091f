use openraft::StorageError;
use openraft::testing::log::{StoreBuilder, Suite};
use tempfile::TempDir;

use super::{Log, Machine, files};
use crate::messages::wire::raft::{FileChange, RaftIdentity, Servers};
use crate::store::{Location, Writer};

struct OnDisk;

impl StoreBuilder<Servers, Log, Machine, TempDir> for OnDisk {
    async fn build(&self) -> Result<(TempDir, Log, Machine), StorageError<Servers>> {
        let folder = tempfile::tempdir().unwrap();
        let location = Location::new(folder.path()).unwrap();
        Log::create(&location, RaftIdentity { cluster: 7, id: 1 }).unwrap();
        let log = Log::open(&location).unwrap().0;
        let machine = Machine::new(Writer::open(&location, false).unwrap(), location.clone(), &log).unwrap();
        Ok((folder, log, machine))
    }
}

#[test]
fn openrafts_storage_suite_passes() {
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .unwrap()
        .block_on(Suite::test_all(OnDisk))
        .unwrap();
}

#[test]
fn a_file_is_whole_wherever_the_log_is_taken_up_again() {
    let piece =
        |position, text: &str| FileChange::Piece { upload: 5, position, bytes: text.as_bytes().to_vec().into() };
    let log =
        || [piece(0, "ab"), piece(2, "cd"), FileChange::Keep { upload: 5, length: 4, path: "staged/in/x".into() }];
    for (done, again) in (0..=3).flat_map(|done| (0..=done).map(move |again| (done, again))) {
        let folder = tempfile::tempdir().unwrap();
        let location = Location::new(folder.path()).unwrap();
        log()
            .into_iter()
            .take(done)
            .chain(log().into_iter().skip(again))
            .for_each(|change| files::apply(&location, change).unwrap());
        assert_eq!(
            std::fs::read(folder.path().join("staged/in/x")).unwrap(),
            b"abcd",
            "{done} done, and again from {again}"
        );
    }
}
