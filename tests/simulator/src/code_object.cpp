#include "code_object.h"

#include "metadata.h"

namespace sim {
namespace {

struct Header {
  u8 identity[16];
  u16 type, machine;
  u32 version;
  u64 entry, segments_offset, sections_offset;
  u32 flags;
  u16 size, segment_size, segments, section_size, sections, names_section;
};

struct Section {
  u32 name, type;
  u64 flags, address, offset, size;
  u32 link, info;
  u64 alignment, entry_size;
};

struct Symbol {
  u32 name;
  u8 info, other;
  u16 section;
  u64 address, size;
};

constexpr u16 kSharedObject = 3, kAmdgpu = 224;
constexpr u32 kSymbols = 2, kNotes = 7, kNoBits = 8, kDynamicSymbols = 11;
constexpr u64 kAllocated = 2, kExecutable = 4;
constexpr u32 kMetadataNote = 32;
constexpr u8 kFunction = 2;

std::string_view slice(std::string_view file, u64 offset, u64 size) {
  if (offset > file.size() || size > file.size() - offset) fault("the code object is cut short");
  return file.substr(offset, size);
}

template <class T>
T read(std::string_view file, u64 offset) {
  return read_at<T>(slice(file, offset, sizeof(T)).data());
}

Metadata find_metadata(std::string_view notes) {
  const auto padded = [](u64 size) { return (size + 3) / 4 * 4; };
  for (u64 at = 0; at < notes.size();) {
    const u32 size = read<u32>(notes, at + 4), type = read<u32>(notes, at + 8);
    at += 12 + padded(read<u32>(notes, at));
    std::string_view body = slice(notes, at, size);
    if (type == kMetadataNote) return Metadata::parse(body);
    at += padded(size);
  }
  return {};
}

Kernel describe(const Metadata& entry) {
  Kernel kernel;
  kernel.name = entry[".name"].text;
  kernel.vgprs = entry[".vgpr_count"].number;
  kernel.sgprs = entry[".sgpr_count"].number;
  kernel.max_threads = entry[".max_flat_workgroup_size"].number;
  for (const Metadata& argument : entry[".args"].items) {
    kernel.arguments.push_back({std::string(argument[".value_kind"].text), u32(argument[".offset"].number),
                                u32(argument[".size"].number)});
  }
  return kernel;
}

}  // namespace

std::string_view CodeObject::measure(const void* file) {
  const char* bytes = static_cast<const char*>(file);
  if (!file || std::strncmp(bytes, "\177ELF", 4) != 0) fault("the image is not an ELF file");
  const auto header = read_at<Header>(file);
  if (header.machine != kAmdgpu || header.type != kSharedObject) {
    fault("the image is not a linked AMDGPU code object");
  }
  // The linker puts the section table last.
  return {bytes, header.sections_offset + header.sections * sizeof(Section)};
}

CodeObject::CodeObject(std::string_view file) {
  const auto header = read<Header>(file, 0);
  const auto section_at = [&](u32 index) {
    return read<Section>(file, header.sections_offset + index * sizeof(Section));
  };
  Metadata metadata;
  for (u32 i = 0; i < header.sections; ++i) {
    const Section section = section_at(i);
    if (!(section.flags & kAllocated)) continue;
    if (image.size() < section.address + section.size) image.resize(section.address + section.size);
    if (section.type == kNoBits) continue;
    const std::string_view bytes = slice(file, section.offset, section.size);
    std::memcpy(image.data() + section.address, bytes.data(), bytes.size());
    if (section.type == kNotes && metadata.items.empty()) metadata = find_metadata(bytes);
    if (section.flags & kExecutable) {
      text_begin_ = section.address;
      decoded_.resize(section.size / 4);
    }
  }

  const std::string_view triple = metadata["amdhsa.target"].text;
  if (triple.find("gfx") == triple.npos) fault("the code object names no target");
  target = triple.substr(triple.find("gfx"));
  target = target.substr(0, target.find(':'));
  if (runs_on("gfx10-3-generic", target)) {
    family = Family::gfx10;
  } else if (runs_on("gfx11-generic", target)) {
    family = Family::gfx11;
  } else if (runs_on("gfx12-generic", target)) {
    family = Family::gfx12;
  } else {
    fault("the code object is for %s, which is not simulated", target.c_str());
  }
  decoder_ = std::make_unique<Decoder>(target, family);

  for (const Metadata& entry : metadata["amdhsa.kernels"].items) kernels.push_back(describe(entry));
  const std::string_view loaded(reinterpret_cast<const char*>(image.data()), image.size());
  for (u32 i = 0; i < header.sections; ++i) {
    const Section table = section_at(i);
    if (table.type != kSymbols && table.type != kDynamicSymbols) continue;
    const Section names = section_at(table.link);
    for (u64 at = 0; at < table.size; at += sizeof(Symbol)) {
      const auto symbol = read<Symbol>(file, table.offset + at);
      if ((symbol.info & 15) == kFunction) {
        functions_.push_back({u32(symbol.address), u32(symbol.address + symbol.size)});
      }
      const std::string_view name = slice(file, names.offset + symbol.name, 1).data();
      if (!name.ends_with(".kd")) continue;
      for (Kernel& kernel : kernels) {
        if (name.substr(0, name.size() - 3) != kernel.name) continue;
        kernel.descriptor = read<KernelDescriptor>(loaded, symbol.address);
        kernel.entry = symbol.address + kernel.descriptor.entry_offset;
      }
    }
  }
}

const Instruction& CodeObject::decode(u32 address) {
  const u32 slot = (address - text_begin_) / 4;
  if (slot >= decoded_.size()) fault("the wave left the code, for address 0x%x", address);
  decoded_[slot] = decoder_->decode(image.data() + address, 4 * (decoded_.size() - slot), address);
  return *decoded_[slot];
}

std::string CodeObject::unknown_instructions() {
  std::string report;
  std::vector<bool> seen(decoded_.size());
  for (const Function& function : functions_) {
    for (u32 address = function.begin; address < function.end;) {
      const u32 slot = (address - text_begin_) / 4;
      if (slot >= seen.size() || seen[slot]) break;
      seen[slot] = true;
      const auto instruction = decoder_->decode(&image[address], function.end - address, address);
      if (!instruction->problem.empty()) {
        report += instruction->problem + ": " + instruction->text + "\n";
      }
      address += instruction->size;
    }
  }
  return report;
}

bool runs_on(const std::string& code, const std::string& device) {
  const auto among = [&](const char* prefix, char last) {
    return device.size() == 7 && device.starts_with(prefix) && device[6] >= '0' && device[6] <= last;
  };
  if (code == device) return true;
  if (code == "gfx10-3-generic") return among("gfx103", '6');
  if (code == "gfx11-generic") return among("gfx110", '3') || among("gfx115", '3');
  return code == "gfx12-generic" && among("gfx120", '1');
}

}  // namespace sim
