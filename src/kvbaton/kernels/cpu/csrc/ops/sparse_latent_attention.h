// Latent attention to the keys that an indexer chose. It is the dense kernel, reading a list of positions.
#pragma once

#include "latent_attention.h"

namespace kvbaton::ISA {

inline Op lower_sparse_latent_attention(const Fields& fields) {
  return latent_attention_to(Chosen::from(fields, "chosen"), fields);
}

}  // namespace kvbaton::ISA
