//! The guide's examples, as they are printed.

use crate::common::*;

#[test]
fn every_example_prints_what_the_guide_says() {
    let blocks = |language: &str| -> Vec<&str> {
        include_str!("../../docs/guide.md").split("```").filter_map(|block| block.strip_prefix(language)).collect()
    };
    let (cluster, examples, results) = (Cluster::with_cpus(2), blocks("sh\n"), blocks("text\n"));
    assert!(!examples.is_empty() && examples.len() == results.len());
    for (example, result) in examples.into_iter().zip(results) {
        assert_eq!(cluster.shell(&format!("set -e\n{example}")).ok(), result);
    }
}
