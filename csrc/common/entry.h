// How Python calls into C++. An op's entries.cpp defines its entry points, and bindings.cpp gives
// each one to Python as a function of keyword arguments.
#pragma once

#include <map>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <variant>
#include <vector>

#include "common/types.h"

namespace hmstunet {

// The named values of one call. native.py has turned tensors into addresses, and None into 0.
class Fields {
 public:
  using Value = std::variant<int64_t, double, std::vector<int>>;

  // Converts to the type that it initialises, as in `Problem{.height = fields["height"]}`.
  struct Field {
    const Value& value;

    template <class T>
      requires std::is_scalar_v<T>
    operator T() const {
      if constexpr (std::is_pointer_v<T>) {
        return reinterpret_cast<T>(std::get<int64_t>(value));
      } else if constexpr (std::is_floating_point_v<T>) {
        const double* real = std::get_if<double>(&value);
        return real ? *real : std::get<int64_t>(value);
      } else {
        return static_cast<T>(std::get<int64_t>(value));
      }
    }
    const std::vector<int>& list() const { return std::get<std::vector<int>>(value); }
  };

  Field operator[](const std::string& name) const {
    const auto found = values.find(name);
    if (found == values.end()) throw std::invalid_argument("the call lacks the field " + name);
    return {found->second};
  }

  Queue queue() const { return {.device = (*this)["device"], .stream = (*this)["stream"]}; }

  std::map<std::string, Value> values;
};

// Returns a size, or 0 if it has nothing to say.
using Entry = int64_t(const Fields&);

inline std::map<std::string, Entry*>& entries() {
  static std::map<std::string, Entry*> all;
  return all;
}

}  // namespace hmstunet

// Defines the entry point `name`, whose body reads `fields`.
#define ENTRY(name)                                                            \
  int64_t name##_entry(const Fields& fields);                                  \
  const bool name##_is_listed = entries().emplace(#name, name##_entry).second; \
  int64_t name##_entry(const Fields& fields)
