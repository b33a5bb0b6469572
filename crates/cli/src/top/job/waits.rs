//! The graph of who waits for whom.
//!
//! The library cannot tell whether a program needs all its operations to end or any one. So a rank is deadlocked only if
//! none of those that it waits for, directly or not, can still act.

use std::collections::{BTreeSet, HashMap};

use petgraph::algo::kosaraju_scc;
use petgraph::graph::{DiGraph, NodeIndex};
use petgraph::visit::{Dfs, EdgeFiltered, EdgeRef, Reversed};
use ripstop_runtime::view::Trouble;

use super::members::{Members, State};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Edge {
    /// An operation names the other rank.
    Direct,
    /// A step of a collective does.
    Collective,
    /// The other rank is one of those that might end the wait.
    Possible,
}

/// Its first nodes are the members. The rest stand for all of them, and for each host's, which keeps it sparse.
pub struct Waits {
    graph: DiGraph<(), Edge>,
    members: usize,
    pub deadlocked: BTreeSet<usize>,
}

impl Waits {
    pub fn new(members: &Members) -> Self {
        let mut graph = DiGraph::new();
        let nodes: Vec<NodeIndex> = members.all.iter().map(|_| graph.add_node(())).collect();
        let (anybody, mut hosts) = (graph.add_node(()), HashMap::new());
        for (member, &node) in members.all.iter().zip(&nodes) {
            let host = *hosts.entry(&member.host).or_insert_with(|| graph.add_node(()));
            graph.extend_with_edges([(anybody, node, Edge::Possible), (host, node, Edge::Possible)]);
            graph.extend_with_edges(member.may_wait_unseen().then_some((node, host, Edge::Possible)));
            if member.state == State::Waiting {
                graph.extend_with_edges(member.waits_for_more.then_some((node, anybody, Edge::Possible)));
                graph.extend_with_edges(member.waits.iter().map(|wait| match wait.peer {
                    Some(peer) if wait.reading.call.is_collective() => (node, nodes[peer], Edge::Collective),
                    Some(peer) => (node, nodes[peer], Edge::Direct),
                    None => (node, anybody, Edge::Possible),
                }));
            }
        }
        let mut waits = Waits { graph, members: nodes.len(), deadlocked: BTreeSet::new() };
        let (stuck, others): (BTreeSet<_>, BTreeSet<_>) =
            (0..nodes.len()).partition(|&it| members.all[it].is_stuck());
        let mut may_act: BTreeSet<_> =
            others.into_iter().filter(|&it| members.all[it].state != State::Lost(Trouble::Gone)).collect();
        // So may a rank that was not found, and any client of a process that is no rank.
        if members.missing.len() > members.lost().len()
            || members.all.iter().all(|member| member.rank.is_none())
        {
            may_act.insert(anybody.index());
        }
        waits.deadlocked = &stuck - &waits.waiting_for(&may_act, Edge::Possible);
        waits
    }

    /// The other members that wait for any of these, directly or not, by edges up to the `loosest`.
    pub fn waiting_for(&self, causes: &BTreeSet<usize>, loosest: Edge) -> BTreeSet<usize> {
        let graph = EdgeFiltered::from_fn(Reversed(&self.graph), |edge| *edge.weight() <= loosest);
        let mut search = Dfs::empty(&graph);
        search.stack.extend(causes.iter().map(|&cause| NodeIndex::new(cause)));
        let reached = std::iter::from_fn(|| search.next(&graph)).map(NodeIndex::index);
        reached.filter(|index| *index < self.members && !causes.contains(index)).collect()
    }

    /// The groups of deadlocked members in which each waits for every other, by edges up to the `loosest`.
    pub fn cycles(&self, loosest: Edge) -> Vec<BTreeSet<usize>> {
        let graph = self.graph.filter_map(|_, ()| Some(()), |_, &edge| (edge <= loosest).then_some(()));
        let is_cycle = |nodes: &Vec<NodeIndex>| nodes.len() > 1 || graph.contains_edge(nodes[0], nodes[0]);
        let cycles = kosaraju_scc(&graph).into_iter().filter(is_cycle);
        let cycles = cycles.map(|nodes| nodes.into_iter().map(NodeIndex::index).collect::<BTreeSet<_>>());
        let mut cycles: Vec<_> = cycles.filter(|cycle| cycle.is_subset(&self.deadlocked)).collect();
        cycles.sort();
        cycles
    }
}
