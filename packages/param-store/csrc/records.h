// Fixed-size records, found by id.
//
// Records are numbered 0..size-1 without gaps and lie in chunks that never move, so growth copies
// nothing but the index. The index is a linear-probing table of 8-byte entries: the top half of
// the id's hash, then the record's number plus one. Zero is an empty entry, so no id is reserved.
#pragma once

#include <algorithm>
#include <cstddef>
#include <stdexcept>
#include <vector>

#include "native/pages.h"
#include "random.h"

namespace param_store {

using native::map_pages, native::Pages;

// The start of a record. Its values and slots follow.
struct Record {
  int64_t id;
  int64_t touched : 48;  // the table's step when the row was last written
  uint64_t epoch : 16;   // which two saves that write fell between
  char* data() { return reinterpret_cast<char*>(this + 1); }
};
static_assert(sizeof(Record) == 16);

class Records {
 public:
  explicit Records(size_t stride) : stride_(stride) {
    while ((stride_ << (chunk_bits_ + 1)) <= kChunkBytes) ++chunk_bits_;
    rebuild_index(9);
  }

  size_t size() const { return size_; }
  size_t stride() const { return stride_; }

  Record* at(size_t number) const {
    const size_t within = number & ((size_t{1} << chunk_bits_) - 1);
    return reinterpret_cast<Record*>(chunks_[number >> chunk_bits_].get() + within * stride_);
  }

  // After this, `extra` appends cannot fail.
  void reserve(size_t extra) {
    const size_t wanted = size_ + extra;
    if (wanted > kMaxRecords) throw std::length_error("a shard holds at most 2**31 rows a table");
    const size_t had = chunks_.size();
    try {
      while ((chunks_.size() << chunk_bits_) < wanted) {
        chunks_.push_back(map_pages(stride_ << chunk_bits_, !chunks_.empty()));
      }
      int bits = index_bits_;
      while (wanted * 4 > (size_t{3} << bits)) ++bits;
      if (bits != index_bits_) rebuild_index(bits);
    } catch (const std::bad_alloc&) {
      chunks_.resize(had);  // or else a refused change would keep all the memory that was left
      throw;
    }
  }

  // `id` must be absent. The caller fills in the rest of the record.
  Record* append(int64_t id) {
    reserve(1);
    place(tag_of(id) | (size_ + 1));
    Record* record = at(size_++);
    record->id = id;
    return record;
  }

  Record* find(int64_t id) const {
    const uint64_t entry = index()[position_of(id)];
    return entry ? record_of(entry) : nullptr;
  }

  // The record's number, or -1.
  int64_t number_of(int64_t id) const {
    return static_cast<int64_t>(index()[position_of(id)] & kNumberMask) - 1;
  }

  // The last record moves into the gap.
  void erase(int64_t id) {
    uint64_t* entries = index();
    size_t hole = position_of(id);
    const uint64_t erased = entries[hole];
    if (!erased) return;
    // Later entries of the run move back, unless that would put one before its home.
    for (size_t next = (hole + 1) & mask(); entries[next]; next = (next + 1) & mask()) {
      if (((next - home(entries[next])) & mask()) >= ((next - hole) & mask())) {
        entries[hole] = entries[next];
        hole = next;
      }
    }
    entries[hole] = 0;
    Record* last = at(--size_);
    if (last == record_of(erased)) return;
    entries[position_of(last->id)] = tag_of(last->id) | (erased & kNumberMask);
    std::memcpy(record_of(erased), last, stride_);
  }

  // Calls visit(i, the record of ids[i] or null) in order; `visit` may append. Index entries and
  // the first `bytes` of each record are prefetched, since cache misses are most of the cost.
  template <class Visit>
  void for_each(const int64_t* ids, size_t count, size_t bytes, Visit visit) {
    constexpr size_t kAhead = 8;
    bytes = std::min<size_t>(bytes, 1024);  // the hardware follows longer rows by itself
    for (size_t i = 0; i < count; ++i) {
      if (i + 2 * kAhead < count) __builtin_prefetch(index() + home(tag_of(ids[i + 2 * kAhead])));
      if (i + kAhead < count) {
        if (const char* start = likely_record(ids[i + kAhead])) {
          for (size_t offset = 0; offset < bytes; offset += 64) __builtin_prefetch(start + offset);
          __builtin_prefetch(start + bytes - 1);
        }
      }
      visit(i, find(ids[i]));
    }
  }

 private:
  static constexpr size_t kChunkBytes = size_t{32} << 20;
  static constexpr size_t kMaxRecords = size_t{1} << 31;
  static constexpr uint64_t kNumberMask = 0xFFFFFFFFull;

  // Unrelated to the hash that chose the shard, which all ids here have in common.
  static uint64_t tag_of(int64_t id) { return draw(id, 1) & ~kNumberMask; }

  uint64_t* index() const { return reinterpret_cast<uint64_t*>(index_.get()); }
  size_t mask() const { return (size_t{1} << index_bits_) - 1; }
  size_t home(uint64_t entry) const { return entry >> (64 - index_bits_); }
  Record* record_of(uint64_t entry) const { return at((entry & kNumberMask) - 1); }

  // Where the entry of `id` is, or else the empty entry that ends its run.
  size_t position_of(int64_t id) const {
    const uint64_t tag = tag_of(id);
    for (size_t position = home(tag);; position = (position + 1) & mask()) {
      const uint64_t entry = index()[position];
      if (!entry || ((entry & ~kNumberMask) == tag && record_of(entry)->id == id)) return position;
    }
  }

  // Judges by the tag alone, so it reads no record.
  const char* likely_record(int64_t id) const {
    const uint64_t tag = tag_of(id);
    for (size_t position = home(tag);; position = (position + 1) & mask()) {
      const uint64_t entry = index()[position];
      if (!entry) return nullptr;
      if ((entry & ~kNumberMask) == tag) return reinterpret_cast<char*>(record_of(entry));
    }
  }

  void place(uint64_t entry) {
    size_t position = home(entry);
    while (index()[position]) position = (position + 1) & mask();
    index()[position] = entry;
  }

  void rebuild_index(int bits) {
    Pages old = map_pages(size_t{8} << bits, true);
    const size_t old_count = index_ ? mask() + 1 : 0;
    old.swap(index_);
    index_bits_ = bits;
    const auto* entries = reinterpret_cast<const uint64_t*>(old.get());
    for (size_t i = 0; i < old_count; ++i) {
      if (entries[i]) place(entries[i]);
    }
  }

  size_t stride_;
  size_t size_ = 0;
  int chunk_bits_ = 0;
  int index_bits_ = 0;
  std::vector<Pages> chunks_;
  Pages index_;
};

}  // namespace param_store
