// Makes the panels that blocks.h describes, and reads an output's weights back from them.
#pragma once

#include "blocks.h"
#include "matrix.h"

namespace rowmill {

// One output's share of a group.
struct Column {
  uint8_t codes[kBlockGroup];
  uint16_t values[2][2 * kGroupUnits];  // the spans' scales and minimums, as they are stored
  uint16_t factors[2];                  // float16, for values that are bytes
};

size_t panel_bytes(Quant quant, int inputs);

// Bytes of a row in ggml's type of that name, or 0 if the inputs are not whole blocks of it.
size_t ggml_row_bytes(Quant quant, int inputs);
// Fills `column` from the ggml blocks that hold its first `units`. Returns the next block.
const uint8_t* read_ggml(Quant quant, const uint8_t* blocks, int units, Column& column);

// These two fill a zeroed panel from up to 16 rows. `transcode` is false if a scale is not finite.
bool transcode(Quant quant, const uint8_t* rows, int count, int inputs, char* panel);
// Packs (rows - centre) / balance. The layout has no table.
void quantise(Quant quant, Fit fit, const float* rows, int count, int inputs, const float* centre,
              const float* balance, char* panel);

void unpack_output(const Matrix& matrix, int output, float* out);

}  // namespace rowmill
