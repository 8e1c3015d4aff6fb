#include "fields.h"

#include <stdexcept>

namespace kvbaton {

Fields::Fields(std::string op, std::map<std::string, Value> values) : op_(std::move(op)), values_(std::move(values)) {}

void Fields::require(bool holds, const std::string& fault) const {
  if (!holds) throw std::invalid_argument(op_ + ": " + fault);
}

bool Fields::has(const std::string& name) const { return values_.contains(name); }

template <class Kind>
const Kind& Fields::get(const std::string& name) const {
  require(has(name), name + " is missing");
  const Kind* value = std::get_if<Kind>(&values_.at(name));
  require(value, name + " is of another kind");
  return *value;
}

double Fields::number(const std::string& name) const { return get<double>(name); }

int Fields::integer(const std::string& name) const {
  const double value = number(name);
  require(value >= INT32_MIN && value <= INT32_MAX, name + " is out of range");
  return static_cast<int>(value);
}

bool Fields::flag(const std::string& name) const { return number(name) != 0; }

const Tensor& Fields::tensor(const std::string& name) const { return get<Tensor>(name); }

const Matrix& Fields::matrix(const std::string& name) const { return get<Matrix>(name); }

const Tensor& Fields::floats(const std::string& name, size_t dimensions) const {
  const Tensor& found = tensor(name);
  require(found.dtype == Dtype::kFloat32, name + " is not float32");
  require(found.shape.size() == dimensions, name + " has the wrong number of dimensions");
  size_t stride = 1;
  for (size_t i = dimensions; i-- > 0; stride *= found.shape[i]) {
    require(found.shape[i] == 1 || found.strides[i] == stride, name + " is not contiguous");
  }
  return found;
}

Rows Fields::rows(const std::string& name) const {
  const Tensor& found = floats(name, 2);
  return {static_cast<float*>(found.data), found.shape[0], static_cast<int>(found.shape[1])};
}

Rows Fields::rows(const std::string& name, int width) const {
  const Rows found = rows(name);
  require(found.width == width, name + " must have " + std::to_string(width) + " columns");
  return found;
}

const float* Fields::vector(const std::string& name, int size) const {
  const Tensor& found = floats(name, 1);
  require(found.shape[0] == size_t(size), name + " must have " + std::to_string(size) + " values");
  return static_cast<const float*>(found.data);
}

Norm Fields::norm(const std::string& name, int size) const {
  if (!has(name + ".weight")) return {};
  return {vector(name + ".weight", size), static_cast<float>(number(name + ".epsilon"))};
}

}  // namespace kvbaton
