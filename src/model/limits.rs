//! The stated limits on what users and peers may bring. docs/commands.md lists them.

pub const TASKS_PER_JOB: u64 = 1_000_000_000;
/// Comma-separated parts of an array, and indices in parts that have to be spelled out one by one.
pub const ARRAY_PARTS: usize = 1_000_000;
/// Script, arguments and environment together.
pub const SUBMIT_BYTES: usize = 16 << 20;
/// Names, keys and requirements.
pub const NAME_BYTES: usize = 1024;
/// Of one job.
pub const DEPENDENCIES: usize = 10_000;
pub const FLOW_STEPS: usize = 10_000;
/// A flow or a configuration.
pub const TOML_BYTES: u64 = 16 << 20;
pub const SWEEP_ROWS: usize = 10_000_000;
pub const SWEEP_BYTES: u64 = 1 << 30;
/// In the command, variables and paths of one sweep.
pub const SWEEP_PLACEHOLDERS: usize = 1000;
/// A sweep's paths, as written, times its tasks. Each is filled in at submit, to see whether rows share a file.
pub const SWEEP_PATH_BYTES: u64 = 4 << 30;
/// Of one script.
pub const OPTION_LINES: usize = 1000;
pub const ROW_BYTES: usize = 16 << 10;
pub const HEADER_BYTES: usize = 8 << 10;
pub const GPUS_PER_NODE: u32 = 1024;
/// The kinds of counted resource that one job may ask for.
pub const RESOURCES_PER_JOB: usize = 32;
pub const NODES_PER_LIST: usize = 1_000_000;
/// Of all the names in a list, spelled out.
pub const NODE_LIST_BYTES: usize = 24 << 20;
/// As of a host's name.
pub const NODE_NAME_BYTES: usize = 253;
/// Jobs and ranges of tasks that one request names, counted once for each time that it does.
pub const SELECTED_PARTS: u64 = 10_000_000;
/// Leaves room for the largest submit with the largest array.
pub const FRAME_BYTES: usize = 2 * SUBMIT_BYTES;
/// All that a peer can make the server hold before it is authenticated.
pub const HELLO_BYTES: usize = 64 << 10;
pub const SQL_BYTES: usize = 256 << 10;
/// One value, or one row of a result.
pub const SQL_ROW_BYTES: usize = 1 << 20;
pub const SQL_MEMORY_BYTES: u64 = 128 << 20;
pub const SQL_TIME: std::time::Duration = std::time::Duration::from_secs(3600);
/// A query's temporary files, and what the store's log grows by because of it.
pub const SQL_DISK_BYTES: u64 = 1 << 30;
pub const NODES_PER_TASK: u32 = 10_000;
pub const RANKS: u32 = 1 << 20;
/// Of a sweep whose values give `--mem`.
pub const ROWS_WITH_MEMORY: usize = 1_000_000;
/// Of one job, each way.
pub const STAGED_PATHS: usize = 1000;
pub const EVENTS_KEPT: u64 = 1_000_000;
/// In one request.
pub const JOBS_AT_ONCE: usize = 1000;
/// A reader of events, or over HTTP, who takes nothing for this long is dropped.
pub const STALL_TIME: std::time::Duration = std::time::Duration::from_secs(15);
/// For how long the address from `dunlin web` is good.
pub const LOGIN_CODE_TIME: std::time::Duration = std::time::Duration::from_secs(600);
/// Of a request over HTTP.
pub const BODY_BYTES: usize = 20 << 20;
/// The objects in such a body, and all its values. Each takes far more memory than its text does.
pub const BODY_OBJECTS: usize = 250_000;
pub const BODY_VALUES: usize = 2_000_000;
