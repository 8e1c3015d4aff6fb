// The fields of one Python operation, by name, as the file that lowers it reads them.
#pragma once

#include <map>
#include <string>
#include <variant>

#include "interface.h"

namespace kvbaton {

// A tensor of any strides, which are counted in elements.
struct Tensor {
  void* data;
  Dtype dtype;
  std::vector<size_t> shape, strides;
};

// A contiguous float32 buffer with a row for each token.
struct Rows {
  float* data;
  size_t count;
  int width;

  bool hold(size_t rows) const { return rows <= count; }
};

// Each accessor throws std::invalid_argument, with the field's name, unless the field is there and
// is of the kind and the size that were asked for. A field that is None in Python is absent here.
// The pointers stay valid for as long as the lowered operation lives.
class Fields {
 public:
  using Value = std::variant<double, Tensor, Matrix>;

  Fields(std::string op, std::map<std::string, Value> values);

  bool has(const std::string& name) const;
  double number(const std::string& name) const;
  int integer(const std::string& name) const;
  bool flag(const std::string& name) const;
  const Tensor& tensor(const std::string& name) const;
  const Matrix& matrix(const std::string& name) const;
  Rows rows(const std::string& name) const;
  Rows rows(const std::string& name, int width) const;
  const float* vector(const std::string& name, int size) const;
  Norm norm(const std::string& name, int size) const;  // it has no weights if it is absent

  // Throws a message that names the operation.
  void require(bool holds, const std::string& fault) const;

 private:
  template <class Kind>
  const Kind& get(const std::string& name) const;
  const Tensor& floats(const std::string& name, size_t dimensions) const;

  std::string op_;
  std::map<std::string, Value> values_;
};

}  // namespace kvbaton
