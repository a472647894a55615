//! Where each row of a table is served. It is derived from the layout, and never patched.

use std::collections::HashMap;
use std::ops::Range;

use crate::layout::{Layout, Owner, Tile};
use crate::limits::ROUTE_ROWS;

/// The bands of a table that have the same tiles. However many they are, a bag needs one partial
/// sum from them.
#[derive(Debug)]
pub struct Route {
    /// The row from which its ids count, so that they fit in 32 bits.
    pub base: usize,
    pub tiles: Vec<Tile>,
    /// The ranks that hold a tile, ascending.
    pub holders: Vec<usize>,
}

impl Route {
    pub fn is_replicated(&self) -> bool {
        self.tiles[0].owner == Owner::Replicated
    }

    pub fn tiles_on(&self, rank: usize) -> impl Iterator<Item = &Tile> {
        self.tiles.iter().filter(move |tile| tile.owner.includes(rank))
    }

    /// The other ranks that `rank` needs for a look-up.
    pub fn remote_servers(&self, rank: usize) -> impl Iterator<Item = usize> {
        let holders = if self.is_replicated() { &[][..] } else { &self.holders };
        holders.iter().copied().filter(move |&holder| holder != rank)
    }
}

#[derive(Debug)]
pub struct Routes {
    routes: Vec<Route>,
    /// The first row of every run of rows but the first, and the route of every run.
    edges: Vec<u64>,
    route_of_run: Vec<u32>,
}

impl Routes {
    pub fn new(layout: &Layout, world_size: usize) -> Self {
        let (mut routes, mut edges, mut route_of_run) = (Vec::new(), Vec::new(), Vec::new());
        let mut known = HashMap::new();
        for band in layout.bands() {
            for window in band.rows.start / ROUTE_ROWS..band.rows.end.div_ceil(ROUTE_ROWS) {
                let base = window * ROUTE_ROWS;
                let route = *known.entry((base, &band.tiles)).or_insert_with(|| {
                    let owners = band.tiles.iter().flat_map(|tile| tile.owner.ranks(world_size));
                    let mut holders: Vec<_> = owners.collect();
                    holders.sort_unstable();
                    holders.dedup();
                    routes.push(Route { base, tiles: band.tiles.clone(), holders });
                    routes.len() as u32 - 1
                });
                edges.push(band.rows.start.max(base) as u64);
                route_of_run.push(route);
            }
        }
        edges.remove(0);
        Self { routes, edges, route_of_run }
    }

    pub fn all(&self) -> &[Route] {
        &self.routes
    }

    /// Each route's rows, if there are so few runs that testing every id against each is quickest.
    pub fn few_ranges(&self) -> Option<impl Iterator<Item = Range<u64>>> {
        const FEW: usize = 4;
        let starts = std::iter::once(&0).chain(&self.edges);
        let ranges =
            starts.zip(self.edges.iter().chain([&u64::MAX])).map(|(&start, &end)| start..end);
        (self.route_of_run.len() == self.routes.len() && self.routes.len() <= FEW).then_some(ranges)
    }

    /// The index of the route that serves a row.
    #[inline]
    pub fn of_row(&self, row: u64) -> u32 {
        self.route_of_run[self.edges.partition_point(|&edge| edge <= row)]
    }
}
