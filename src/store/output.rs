//! Reading captured output: by task, for `logs`, and by arrival, for following.

use rusqlite::Row;

use super::{PAGE_BYTES, PAGE_ROWS, Reader, Result};
use crate::messages::wire::client::{LogQuery, OutputChunk};
use crate::model::ids::JobId;
use crate::model::spec::Stream;

macro_rules! select_chunks {
    ($rest:literal) => {
        concat!(
            "SELECT id, job, task_index, stream, attempt, offset, length, segment, position, data FROM output ",
            $rest
        )
    };
}

/// How far a listing by task has come.
#[derive(Debug, Clone)]
pub struct LogCursor {
    job: JobId,
    /// The indices that are left, ends included.
    next_index: u64,
    last_index: u32,
    /// The task that is being read.
    task: Option<TaskCursor>,
    /// Chunks stored after this one are left for whoever follows.
    newest: u64,
}

#[derive(Debug, Clone, Copy)]
struct TaskCursor {
    index: u32,
    attempt: u32,
    /// Of the first chunk that is left, and how much of that chunk to skip.
    offset: u64,
    skip: usize,
}

impl LogCursor {
    pub fn new(job: JobId, first_index: u32, last_index: u32, newest: u64) -> Self {
        Self { job, next_index: first_index.into(), last_index, task: None, newest }
    }
}

/// Chunks on their way to one reply.
#[derive(Default)]
struct Page {
    chunks: Vec<OutputChunk>,
    bytes: usize,
}

impl Page {
    fn is_full(&self) -> bool {
        self.chunks.len() >= PAGE_ROWS || self.bytes >= PAGE_BYTES
    }

    fn push(&mut self, chunk: OutputChunk) {
        self.bytes += chunk.data.len();
        self.chunks.push(chunk);
    }
}

impl Reader {
    /// One page, in order of index. Empty at the end.
    pub fn logs(&self, query: &LogQuery, cursor: &mut LogCursor) -> Result<Vec<OutputChunk>> {
        if self.is_being_pruned(cursor.job)? {
            return Ok(Vec::new());
        }
        let mut page = Page::default();
        let mut statement = self.connection.prepare_cached(select_chunks!(
            "WHERE job = ? AND stream = ? AND task_index = ? AND attempt = ? AND step = 0 AND offset >= ? AND +id <= ?
             ORDER BY offset"
        ))?;
        while let Some(mut task) =
            cursor.task.take().map_or_else(|| self.next_task(query, cursor), |task| Ok(Some(task)))?
        {
            let mut rows =
                statement.query((cursor.job, query.stream, task.index, task.attempt, task.offset, cursor.newest))?;
            while let Some(row) = rows.next()? {
                if page.is_full() {
                    cursor.task = Some(TaskCursor { offset: row.get(5)?, ..task });
                    return Ok(page.chunks);
                }
                let mut chunk = self.chunk(row)?;
                chunk.data.drain(..std::mem::take(&mut task.skip));
                page.push(chunk);
            }
        }
        Ok(page.chunks)
    }

    /// One page of the job's chunks that were stored after `after` and pass `wanted(index, attempt, stream)`. Moves
    /// `after` on, and returns whether more may follow.
    pub fn output_after(
        &self,
        job: JobId,
        after: &mut u64,
        wanted: impl Fn(u32, u32, Stream) -> bool,
    ) -> Result<(Vec<OutputChunk>, bool)> {
        if self.is_being_pruned(job)? {
            return Ok((Vec::new(), false));
        }
        let sql = select_chunks!("INDEXED BY output_by_arrival WHERE job = ? AND id > ? ORDER BY id");
        let mut statement = self.connection.prepare_cached(sql)?;
        let mut rows = statement.query((job, *after))?;
        let mut page = Page::default();
        while !page.is_full()
            && let Some(row) = rows.next()?
        {
            *after = row.get(0)?;
            if wanted(row.get(2)?, row.get(4)?, row.get(3)?) {
                page.push(self.chunk(row)?);
            }
        }
        let more = page.is_full();
        Ok((page.chunks, more))
    }

    /// Up to its last `most` bytes.
    pub(super) fn end_of_stderr(&self, job: JobId, index: u32, attempt: u32, most: usize) -> Result<Vec<u8>> {
        if self.is_being_pruned(job)? {
            return Ok(Vec::new());
        }
        let mut statement = self.connection.prepare_cached(select_chunks!(
            "WHERE job = ? AND stream = ? AND task_index = ? AND attempt = ? AND step = 0 ORDER BY offset DESC"
        ))?;
        let (mut rows, mut end) = (statement.query((job, Stream::Stderr, index, attempt))?, Vec::new());
        while end.len() < most
            && let Some(row) = rows.next()?
        {
            end.splice(..0, self.chunk(row)?.data);
        }
        Ok(end.split_off(end.len().saturating_sub(most)))
    }

    /// The next task with any output on the stream. Tasks without any cost nothing.
    fn next_task(&self, query: &LogQuery, cursor: &mut LogCursor) -> Result<Option<TaskCursor>> {
        let sql =
            "SELECT task_index, (SELECT max(attempt) FROM steps WHERE job = ?1 AND task_index = output.task_index)
                   FROM output WHERE job = ?1 AND stream = ?2 AND task_index BETWEEN ?3 AND ?4 ORDER BY task_index";
        let params = (cursor.job, query.stream, cursor.next_index, cursor.last_index);
        let Some((index, last_attempt)) = self.first(sql, params, |row| <(u32, u32)>::try_from(row))? else {
            return Ok(None);
        };
        cursor.next_index = u64::from(index) + 1;
        let task = TaskCursor { index, attempt: query.attempt.unwrap_or(last_attempt), offset: 0, skip: 0 };
        if query.tail.or(query.tail_bytes).is_none() {
            Ok(Some(task))
        } else {
            self.seek_tail(query, cursor, task).map(Some)
        }
    }

    /// Moves to where the last lines or bytes begin, reading backwards.
    fn seek_tail(&self, query: &LogQuery, cursor: &LogCursor, task: TaskCursor) -> Result<TaskCursor> {
        let [mut lines, mut bytes] = [query.tail, query.tail_bytes].map(|most| most.unwrap_or(u64::MAX));
        if lines == 0 || bytes == 0 {
            return Ok(TaskCursor { offset: i64::MAX as u64, ..task });
        }
        let mut statement = self.connection.prepare_cached(select_chunks!(
            "WHERE job = ? AND stream = ? AND task_index = ? AND attempt = ? AND step = 0 AND length > 0 AND +id <= ?
             ORDER BY offset DESC"
        ))?;
        let mut rows = statement.query((cursor.job, query.stream, task.index, task.attempt, cursor.newest))?;
        // The very last byte begins no line, whatever it is.
        let mut ignored = 1;
        while let Some(row) = rows.next()? {
            let data = self.chunk(row)?.data;
            let searched = &data[..data.len() - std::mem::take(&mut ignored)];
            let floor = (data.len() as u64).saturating_sub(bytes) as usize;
            for (at, _) in searched.iter().enumerate().skip(floor).rev().filter(|(_, byte)| **byte == b'\n') {
                lines -= 1;
                if lines == 0 {
                    return Ok(TaskCursor { offset: row.get(5)?, skip: at + 1, ..task });
                }
            }
            bytes = bytes.saturating_sub(data.len() as u64);
            if bytes == 0 {
                return Ok(TaskCursor { offset: row.get(5)?, skip: floor, ..task });
            }
        }
        Ok(task)
    }

    fn chunk(&self, row: &Row) -> Result<OutputChunk> {
        let (cursor, job, index, stream) = row.try_into()?;
        let data = match row.get(7)? {
            Some(segment) => self.segments.read(job, segment, row.get(8)?, row.get(6)?)?,
            None => row.get(9)?,
        };
        Ok(OutputChunk { cursor, job, index, stream, data })
    }
}
