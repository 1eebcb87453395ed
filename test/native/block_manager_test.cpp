#include "native/sampler/block_manager.h"

#include <map>
#include <random>

#include "test/native/check.h"

namespace cohort::test {
namespace {

TEST("a page that is found holds exactly its prefix, and no page is lost or given out twice") {
  for (const int64_t pageSize : {1, 3}) {
    std::mt19937 random(pageSize);
    BlockManager blocks(pageSize);
    std::vector<BlockTable> tables;
    // What each page was filled with: its scope, and the whole prefix that ends in it.
    std::map<int32_t, std::vector<Symbol>> contents;
    int64_t found = 0, mostUsed = 0;
    for (int step = 0; step < 4000; ++step) {
      if (tables.size() > random() % 6) {
        std::swap(tables[random() % tables.size()], tables.back());
        blocks.release(tables.back());
        tables.pop_back();
        continue;
      }
      const int64_t scope = random() % 2;
      std::vector<Symbol> symbols(random() % 13);
      for (Symbol& symbol : symbols) symbol = random() % 5 == 0 ? -1 : 1;
      const auto prefixOf = [&](size_t page) {
        std::vector prefix(symbols.begin(), symbols.begin() + std::min((page + 1) * pageSize, symbols.size()));
        prefix.push_back(scope);
        return prefix;
      };
      BlockTable table;
      blocks.match(table, symbols, scope);
      for (size_t page = 0; page < table.size(); ++page, ++found) EXPECT(contents.at(table[page]) == prefixOf(page));
      while (std::ssize(table) < blocks.pagesFor(symbols.size())) {
        const int32_t page = blocks.allocate(30);
        for (const BlockTable& other : tables) EXPECT(std::ranges::count(other, page) == 0);
        contents[page] = prefixOf(table.size());
        table.push_back(page);
      }
      blocks.publish(table, symbols, scope);
      tables.push_back(table);
      if (random() % 4 == 0) tables.push_back(blocks.share(table));

      std::map<int32_t, int> holders;
      for (const BlockTable& held : tables) {
        for (const int32_t page : held) ++holders[page];
      }
      EXPECT(blocks.used() == std::ssize(holders));
      for (const auto& [page, count] : holders) EXPECT(blocks.isShared(page) == (count > 1));
      mostUsed = std::max(mostUsed, blocks.used());
    }
    EXPECT(found > 500 && blocks.size() == std::max<int64_t>(30, mostUsed));
  }
}

TEST("eviction takes the prefix that was released first, from its end") {
  BlockManager blocks(1);
  const std::vector<Symbol> older{1, 2, 3}, newer{4, 5};
  for (const auto& symbols : {older, newer}) {
    BlockTable table;
    while (table.size() < symbols.size()) table.push_back(blocks.allocate(5));
    blocks.publish(table, symbols, 0);
    blocks.release(table);
  }
  blocks.allocate(5);
  for (const auto& symbols : {older, newer}) {
    BlockTable table;
    blocks.match(table, symbols, 0);
    EXPECT(table.size() == 2);
  }
}

}  // namespace
}  // namespace cohort::test
