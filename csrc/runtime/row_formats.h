// One row of weights: as a file holds it, and as a matrix's kernels pack it.
#pragma once

#include <cstddef>

#include "kernels/formats.h"

namespace tailrace {

// A stored row's inputs are a multiple of this.
int block_inputs(Format format);

int padded_groups(Format format, int inputs);

size_t stored_row_bytes(Format format, int inputs);

// Floats stay floats, and integers become CodedGroups or IndexedGroups. A block's float scale comes before
// its codes, and a row's after them. Includes the padding to whole groups.
size_t unpacked_row_bytes(Format format, int inputs);

bool can_convert(Format from, Format to);

// From the stored form of one format to the unpacked form of another. Leaves the padding alone.
// `floats` has room for the padded row.
void convert_row(Format from, const uint8_t* stored, int inputs, Format to, uint8_t* out, float* floats,
                 QuantizeRun quantize_run = nullptr);

}  // namespace tailrace
