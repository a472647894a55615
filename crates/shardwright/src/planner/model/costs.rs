//! What each unit of work costs, in nanoseconds. A step's time is linear in these.

use serde::{Deserialize, Serialize};

use crate::layout::Device;

/// One store's work, over a forward and a backward pass.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Kernels {
    /// For each id that a tile gets: it is read twice, and sorted.
    pub id: f64,
    /// For each byte that such an id adds to a sum of rows, and to a sum of gradients.
    pub id_byte: f64,
    /// For each byte of the partial sums that a tile gives, and of their gradients.
    pub bag_byte: f64,
    /// For each distinct row of a step, which is not in any cache yet.
    pub row: f64,
    /// For each byte of such a row, with its optimizer state.
    pub row_byte: f64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Costs {
    /// Python and autograd, once in a step.
    pub step: f64,
    /// The messages of a step to one other rank, before they hold a byte.
    pub peer: f64,
    /// For each feature that one rank asks of one tile, at each end.
    pub segment: f64,
    /// For each id of a batch.
    pub check_id: f64,
    /// For each id of a table that has several routes.
    pub split_id: f64,
    /// For each distinct row of a tile that shares its rows' norms with the band's other tiles.
    pub norm_row: f64,
    /// For each byte of a rank's outputs.
    pub output_byte: f64,
    /// For each byte sent within a host, at each end, packing included.
    pub host_byte: f64,
    /// What a byte between hosts takes beyond that.
    pub network_byte: f64,
    /// For each byte that a reshard sends or receives within a host.
    pub move_byte: f64,
    pub cpu: Kernels,
    pub ssd: Kernels,
    pub cuda: Kernels,
}

/// These and the host's other costs are one run of `shardwright calibrate` on 2 AMD EPYC cores,
/// but for `norm_row`, which is the median of three on 2 Intel Xeon cores.
const CPU: Kernels =
    Kernels { id: 14.5, id_byte: 0.045, bag_byte: 0.28, row: 100.0, row_byte: 0.33 };

/// From the data sheet of an A100 with 80 GB, in bytes for each nanosecond. Never measured.
const GPU_MEMORY_RATE: f64 = 2039.0;
const PCIE_RATE: f64 = 32.0;

/// Assumed: 100 Gbit/s for a host of 8 ranks.
const NETWORK_RATE: f64 = 12.5 / 8.0;

/// Assumed: no row is in the page cache, and a disk serves 100,000 pages a second.
const COLD_ROW: f64 = 10_000.0;

impl Costs {
    pub const BUILT_IN: Self = Self {
        step: 320_000.0,
        peer: 1_600_000.0,
        segment: 1800.0,
        check_id: 4.8,
        split_id: 14.0,
        norm_row: 27.0,
        output_byte: 0.25,
        host_byte: 0.64,
        network_byte: 1.0 / NETWORK_RATE,
        move_byte: 0.5,
        cpu: CPU,
        ssd: Kernels { row: COLD_ROW, ..CPU },
        // Its ids are sorted on the host, and its inputs and outputs pass through host memory.
        cuda: Kernels {
            id: CPU.id,
            id_byte: 2.0 / GPU_MEMORY_RATE,
            bag_byte: CPU.bag_byte + 2.0 / PCIE_RATE,
            row: 8.0 / PCIE_RATE,
            row_byte: 3.0 / GPU_MEMORY_RATE,
        },
    };

    /// How many of them timing steps on one host can tell.
    pub const MEASURABLE: usize = 13;

    pub fn measurable(&mut self) -> [&mut f64; Self::MEASURABLE] {
        [
            &mut self.step,
            &mut self.peer,
            &mut self.segment,
            &mut self.check_id,
            &mut self.split_id,
            &mut self.norm_row,
            &mut self.output_byte,
            &mut self.host_byte,
            &mut self.cpu.id,
            &mut self.cpu.id_byte,
            &mut self.cpu.bag_byte,
            &mut self.cpu.row,
            &mut self.cpu.row_byte,
        ]
    }

    pub fn kernels(&self, device: Device) -> Kernels {
        match device {
            Device::Cpu => self.cpu,
            Device::Ssd => self.ssd,
            Device::Cuda => self.cuda,
        }
    }

    pub fn are_sane(mut self) -> bool {
        const A_MINUTE: f64 = 6e10;
        let kernels = [self.ssd, self.cuda].map(Kernels::values);
        let others = [self.network_byte, self.move_byte].into_iter().chain(kernels.concat());
        let measurable = self.measurable().map(|cost| *cost);
        others.chain(measurable).all(|cost| (0.0..A_MINUTE).contains(&cost))
    }
}

impl Kernels {
    fn values(self) -> [f64; 5] {
        [self.id, self.id_byte, self.bag_byte, self.row, self.row_byte]
    }

    /// A device as good as the better of the two at everything.
    pub fn least(self, other: Self) -> Self {
        let (ours, theirs) = (self.values(), other.values());
        let [id, id_byte, bag_byte, row, row_byte] =
            std::array::from_fn(|i| ours[i].min(theirs[i]));
        Self { id, id_byte, bag_byte, row, row_byte }
    }
}
