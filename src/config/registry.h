#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "config/options.h"

namespace lockstep {

/// Something that a table names by its `type`: a network, injector, loss, optimiser or schedule.
/// It is made with its defaults, filled through `declare`, then validated.
class Component {
 public:
  virtual ~Component() = default;
  virtual void declare(Options& options) = 0;
  /// Checks the rules that span options (`fail_option`), and may derive cheap values from them.
  virtual void validate() {}
};

/// Holds the types of one kind of component, sorted by name.
class RegistryBase {
 public:
  struct Type {
    std::string name;
    std::string summary;
    std::function<std::shared_ptr<Component>()> make;

    /// Lists the type's options for documentation. They cannot be used to read a table.
    std::deque<Option> options() const;
  };
  using DeclareMore = std::function<void(Options&)>;

  /// `kind` is the singular noun for messages, such as "injector".
  explicit RegistryBase(std::string kind) : kind_(std::move(kind)) {}
  const std::string& kind() const { return kind_; }
  const std::vector<Type>& types() const { return types_; }

 protected:
  void add_type(Type type);
  std::shared_ptr<Component> read_component(Node& table, const Place& place,
                                            const DeclareMore& common) const;

 private:
  std::string kind_;
  std::vector<Type> types_;
};

template <class Base>
class Registry : public RegistryBase {
 public:
  using RegistryBase::RegistryBase;

  /// `args` go to T's constructor, so that one class can serve several names.
  template <class T, class... Args>
  void add(std::string name, std::string summary, Args... args) {
    add_type({std::move(name), std::move(summary), [args...] {
                return std::shared_ptr<Component>(static_cast<Base*>(new T(args...)));
              }});
  }

  /// Makes what `table` describes. `common` declares the caller's own keys in the same table.
  std::shared_ptr<Base> read(Node& table, const Place& place,
                             const DeclareMore& common = {}) const {
    return std::static_pointer_cast<Base>(read_component(table, place, common));
  }
};

/// An option that holds a component. `Base` has `static const Registry<Base>& registry()`.
template <class Base>
struct OptionType<std::shared_ptr<Base>> {
  static std::string name() { return Base::registry().kind(); }
  static void read(Node& node, const Place& place, std::shared_ptr<Base>& value) {
    value = Base::registry().read(node, place);
  }
  static std::optional<Node> show(const std::shared_ptr<Base>& /*value*/) { return std::nullopt; }
};

/// Declares `void function(Registry<Base>&)`, which another file defines, and calls it. Because the
/// function is called by name, the linker keeps its file even in a static library.
#define LOCKSTEP_REGISTER(registry, function) \
  void function(decltype(registry)&);         \
  function(registry)

}  // namespace lockstep
