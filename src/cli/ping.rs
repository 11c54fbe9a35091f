//! `ping`.

use std::time::{Duration, Instant};

use clap::{Args, value_parser};
use serde::Serialize;

use super::Place;
use super::error::{Done, Failure};
use super::output::{Listing, Row};
use crate::messages::wire::client::Request;
use crate::model::limits::SUBMIT_BYTES;
use crate::model::units::{format_duration, format_size, parse_size};

#[derive(Args)]
pub struct Ping {
    /// The payloads to send and get back
    #[arg(long = "size", value_name = "SIZE", value_delimiter = ',', value_parser = parse_size)]
    #[arg(default_value = "64B,512B,4K,32K,256K,1M")]
    sizes: Vec<u64>,
    /// Round trips for each size
    #[arg(long, value_name = "N", default_value = "20", value_parser = value_parser!(u32).range(1..))]
    count: u32,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct RoundTrips {
    size: u64,
    median_us: u64,
    worst_us: u64,
}

impl Row for RoundTrips {
    const HEADER: &[&str] = &["SIZE", "MEDIAN", "WORST"];

    fn cells(&self) -> Vec<String> {
        let [median, worst] =
            [self.median_us, self.worst_us].map(|micros| format_duration(Duration::from_micros(micros)));
        vec![format_size(self.size), median, worst]
    }
}

impl Ping {
    pub async fn execute(self, place: &Place) -> Done {
        if self.sizes.iter().any(|size| *size > SUBMIT_BYTES as u64) {
            return Err(Failure::Usage(format!("the largest size is {}", format_size(SUBMIT_BYTES as u64))));
        }
        let mut client = place.client()?;
        // So that connecting is not counted.
        client.tell(&Request::Ping(Vec::new())).await?;
        let mut rows = Vec::new();
        for size in self.sizes {
            let (request, mut micros) = (Request::Ping(vec![0; size as usize]), Vec::new());
            for _ in 0..self.count {
                let began = Instant::now();
                client.tell(&request).await?;
                micros.push(began.elapsed().as_micros() as u64);
            }
            micros.sort_unstable();
            rows.push(RoundTrips { size, median_us: micros[micros.len() / 2], worst_us: micros[micros.len() - 1] });
        }
        let mut listing = Listing::new(self.json);
        listing.page(&rows)?;
        listing.finish()?;
        Ok(())
    }
}
