// Packs the keys and values of dense attention, and of attention in windows.
//
// Needs: f16 bf16
#include "half/pack.h"
#include "window/args.h"
#include "window/family.h"

namespace kitchen::attention::exact {

KITCHEN_KERNEL(half_pack, kPackThreads, 1, PackArgs) {
  pack<false>(args, [&](u32 head, u32 group) KITCHEN_INLINE {
    const u32 batch = head / args.heads, own_head = head % args.heads;
    return [=, &args](const View& view, int key) KITCHEN_INLINE {
      const int row = 16 * group + key;
      const i64 start = batch * view.batch_stride + own_head * view.head_stride + row * view.row_stride;
      return row < args.rows ? static_cast<const u16*>(view.data) + start : nullptr;
    };
  });
}

KITCHEN_KERNEL(window_pack, kPackThreads, 1, WindowPackArgs) {
  pack<kWavesApart>(args, [&](u32 index, u32 group) KITCHEN_INLINE {
    const KeyTiles& tiles = args.tiles;
    const u32 head = tiles.first_head + index, batch = head / args.heads, own_head = head % args.heads;
    const u32 line = group / 2 / tiles.across.w;
    const Point tile = {int(tiles.first_plane + line / tiles.across.h), int(line % tiles.across.h),
                        int(group / 2 % tiles.across.w)};
    const Point corner = tiles.corner_of(tile);
    return [=, &args](const Volume& view, int key) KITCHEN_INLINE {
      const Point at = corner + key_in_tile(group % 2 * 16 + key, args.tiles.flat);
      return at.is_inside(args.tiles.extent) ? view.row(batch, own_head, at) : nullptr;
    };
  });
}

}  // namespace kitchen::attention::exact
