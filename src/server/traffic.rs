//! How much each user has asked of the server lately.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use crate::messages::activity::Activity;
use crate::model::locked;

/// Requests are counted in windows of this length. The present window is reported, and the one before it.
pub const WINDOW: Duration = Duration::from_secs(5);

pub struct Traffic(Mutex<(Instant, [HashMap<Activity, u64>; 2])>);

impl Default for Traffic {
    fn default() -> Self {
        Self(Mutex::new((Instant::now(), Default::default())))
    }
}

impl Traffic {
    fn with_windows<T>(&self, use_them: impl FnOnce(&mut [HashMap<Activity, u64>; 2]) -> T) -> T {
        let (began, windows) = &mut *locked(&self.0);
        let age = began.elapsed();
        if age >= WINDOW {
            let past = std::mem::take(&mut windows[1]);
            (*began, windows[0]) = (Instant::now(), if age < 2 * WINDOW { past } else { HashMap::new() });
        }
        use_them(windows)
    }

    pub fn count(&self, request: Activity) {
        self.with_windows(|[_, present]| *present.entry(request).or_default() += 1);
    }

    /// The recent requests with their counts, the commonest first.
    pub fn recent(&self) -> Vec<(Activity, u64)> {
        let [mut all, present] = self.with_windows(|windows| windows.clone());
        present.into_iter().for_each(|(request, count)| *all.entry(request).or_default() += count);
        let mut all = Vec::from_iter(all);
        all.sort_by_key(|(_, count)| std::cmp::Reverse(*count));
        all
    }
}
