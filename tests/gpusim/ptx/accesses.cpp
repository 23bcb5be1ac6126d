// Loads, stores and atomics, each checked for its bounds and alignment.
#include <cstring>

#include "opcode.h"
#include "warp.h"

namespace gpusim::ptx {
namespace {

// An address in shared memory may come in a 32-bit register.
uint64_t address_of(uint64_t bits, Space space) {
  return space == Space::kShared ? uint32_t(bits) : bits;
}

bool is_in(uint64_t window, uint64_t address) { return address - window < kWindowBytes; }

// In local memory, each lane has bytes of its own behind the same address.
bool is_one_address(const Lanes& addresses) {
  uint64_t differences = 0;
  for (uint64_t address : addresses) differences |= address ^ addresses[0];
  return !differences && !is_in(kLocalWindow, addresses[0]);
}

template <class Element, int Count>
Effect load(Space space) {
  return [=](Warp& warp, const Instruction& self, Mask active) {
    const Lanes& bases = warp.read(self.operands[Count]);
    Lanes* targets[Count];
    for (int i = 0; i < Count; ++i) targets[i] = &warp.registers[self.operands[i].index];
    const auto locate = [&, offset = self.offset](int lane) {
      const uint64_t address = address_of(bases[lane] + offset, space);
      return (const Element*)warp.locate(address, sizeof(Element[Count]), space, Access::kLoad,
                                         lane);
    };
    if (active == kAllLanes && is_one_address(bases)) {  // as for an argument
      const Element* from = locate(0);
      for (int i = 0; i < Count; ++i) targets[i]->fill(from[i]);
      return;
    }
    for_each_lane(active, [&](int lane) {
      const Element* from = locate(lane);
      for (int i = 0; i < Count; ++i) (*targets[i])[lane] = from[i];
    });
  };
}

template <class Element, int Count>
Effect store(Space space) {
  return [=](Warp& warp, const Instruction& self, Mask active) {
    const Lanes& bases = warp.read(self.operands[0]);
    const Lanes* sources[Count];
    for (int i = 0; i < Count; ++i) sources[i] = &warp.read(self.operands[1 + i]);
    for_each_lane(active, [&, offset = self.offset](int lane) {
      Element values[Count];
      for (int i = 0; i < Count; ++i) values[i] = (*sources[i])[lane];
      const uint64_t address = address_of(bases[lane] + offset, space);
      char* const to = warp.locate(address, sizeof values, space, Access::kStore, lane);
      if (is_in(kSharedWindow, address)) {
        warp.block.shared.note_store(to, (char*)values, sizeof values, warp.index);
      }
      std::memcpy(to, values, sizeof values);
    });
  };
}

template <class Element, int Count>
Effect load_or_store(const Opcode& op, Space space) {
  if (op.name == "st") return store<Element, Count>(space);
  if (op.type().kind == Type::kSigned) return load<std::make_signed_t<Element>, Count>(space);
  return load<Element, Count>(space);
}

// `atom` returns the old value, and `red` does not.
Effect atomic(const Opcode& op, Space space) {
  const int first = op.name == "atom", bytes = op.type().width / 8;
  if (op.operands != first + 2 || op.type().pair) return {};
  Compute combine;
  if (op.has("exch")) combine = [](auto sources, Lanes& result) { result = *sources[1]; };
  for (const char* name : {"add", "min", "max", "and", "or", "xor"}) {
    if (!op.has(name)) continue;
    Opcode plain(name);
    plain.types = op.types;
    combine = op.type().is_float() ? decode_float(plain) : decode_integer(plain);
  }
  if (!combine) return {};
  return [=](Warp& warp, const Instruction& self, Mask active) {
    Lanes old{}, combined;
    const Lanes* const sources[] = {&old, &warp.read(self.operands[first + 1])};
    for_each_lane(active, [&](int lane) {
      const uint64_t address =
          address_of(warp.read(self.operands[first])[lane] + self.offset, space);
      char* const at = warp.locate(address, bytes, space, Access::kAtomic, lane);
      std::memcpy(&old[lane], at, bytes);
      combine(sources, combined);
      std::memcpy(at, &combined[lane], bytes);
    });
    if (first) warp.write(self.operands[0], old, active);
  };
}

// `ldmatrix` and `stmatrix` move 8x8 matrices of 16-bit elements. Each lane gives the address of
// one row, and holds two neighbouring elements of each matrix.
Effect move_matrices(const Opcode& op) {
  if (!op.has("m8n8")) return {};
  const bool loads = op.name == "ldmatrix", transposed = op.has("trans");
  const int count = op.operands - 1;
  return [=](Warp& warp, const Instruction& self, Mask active) {
    if (active != kAllLanes) throw Fault("it needs all lanes");
    const Lanes bases = warp.read(self.operands[loads ? count : 0]);
    for (int matrix = 0; matrix < count; ++matrix) {
      const Operand operand = self.operands[matrix + !loads];
      Lanes held = warp.read(operand);
      for (int element = 0; element < 64; ++element) {
        const int row = transposed ? element % 8 : element / 8;
        const int column = transposed ? element / 8 : element % 8;
        const uint64_t address = address_of(bases[8 * matrix + row] + self.offset, Space::kShared);
        char* const in_memory = warp.locate(address + 2 * column, 2, Space::kShared,
                                            loads ? Access::kLoad : Access::kStore, 0);
        char* const in_lane = reinterpret_cast<char*>(&held[element / 2]) + element % 2 * 2;
        if (!loads) warp.block.shared.note_store(in_memory, in_lane, 2, warp.index);
        loads ? std::memcpy(in_lane, in_memory, 2) : std::memcpy(in_memory, in_lane, 2);
      }
      if (loads) warp.write(operand, held, active);
    }
  };
}

}  // namespace

char* Warp::search(uint64_t address, uint32_t bytes, Space space, Access access, int lane) {
  if (address & (bytes - 1)) throw Fault("a misaligned address");
  const uint64_t offset = address % kWindowBytes, window = address - offset;
  const auto within = [&](const char* data, size_t size, bool writable) {
    if (offset + bytes > size) throw Fault("an access outside its arguments or variables");
    if (access != Access::kLoad && !writable) throw Fault("a store to constant memory");
    return const_cast<char*>(data) + offset;
  };
  const Module& module = block.module;
  if (space == Space::kShared || (space == Space::kGeneric && window == kSharedWindow)) {
    if (window != kSharedWindow) throw Fault("an access outside shared memory");
    char* const at = block.shared.locate(offset, bytes);
    if (access == Access::kLoad) block.shared.note_load(at, bytes, index);
    return at;
  }
  if (window == kConstantWindow) {
    return within(module.constant_memory.data(), module.constant_memory.size(), false);
  }
  if (space == Space::kGeneric && window == kArgumentWindow) {
    return within(block.launch.arguments.data(), block.launch.arguments.size(), false);
  }
  if (space == Space::kGeneric && window == kLocalWindow) {
    return within(local_memory_ + lane * module.local_bytes, module.local_bytes, true);
  }
  const Allocation& found = block.last_allocation = block.launch.find_allocation(address, bytes);
  note(address, bytes, access);
  return found.data + (address - found.start);
}

Effect decode_access(const Opcode& op) {
  const Space space = op.has("global")   ? Space::kGlobal
                      : op.has("shared") ? Space::kShared
                                         : Space::kGeneric;
  if (op.name == "atom" || op.name == "red") return atomic(op, space);
  if (op.name == "ldmatrix" || op.name == "stmatrix") return move_matrices(op);
  if (op.name != "ld" && op.name != "st") return {};
  if (op.has("v8")) return {};
  const auto of = [&]<class Element>(Element) {
    if (op.has("v2")) return load_or_store<Element, 2>(op, space);
    return op.has("v4") ? load_or_store<Element, 4>(op, space)
                        : load_or_store<Element, 1>(op, space);
  };
  switch (op.type().width) {
    case 8:
      return of(uint8_t());
    case 16:
      return of(uint16_t());
    case 32:
      return of(uint32_t());
    default:
      return of(uint64_t());
  }
}

}  // namespace gpusim::ptx
