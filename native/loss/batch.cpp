#include "native/loss/batch.h"

#include "native/model/counted_key.h"
#include "native/model/token_ids.h"

namespace cohort {
namespace {

/// Rows of one prompt that go into the same pass.
struct Piece {
  int64_t prompt;
  std::vector<int64_t> rows;
  int64_t tokens;
  bool isKept;
};

/// For each row, where its activations lie if they are to be used.
using Places = std::vector<std::optional<KeptActivations::Place>>;

std::span<const int32_t> part(const std::vector<int32_t>& tokens, Span span) {
  return std::span(tokens).subspan(span.start, span.length);
}

/// How many of a row's tokens are inputs: those before its last scored one. -1 if none is scored.
int64_t inputLength(const Batch& batch, int64_t row) {
  const Span span = batch.rowSpan(row);
  int64_t last = span.length - 1;
  while (last >= 0 && !batch.scored(span.start + last)) --last;
  return last;
}

Places findKept(const Batch& batch, const KeptActivations& kept, bool wholeGroups) {
  Places places;
  std::vector<int64_t> keptTokens(batch.promptOffsets.size());
  std::vector<bool> isSplit(batch.promptOffsets.size());
  std::vector<const KeptActivations::Prompt*> groups;
  for (size_t prompt = 0; prompt + 1 < batch.promptOffsets.size(); ++prompt) {
    groups.push_back(kept.find(batch.prompt(prompt).identity()));
  }
  for (int64_t row = 0; row < batch.rows(); ++row) {
    const int64_t prompt = batch.promptOfRow[row];
    places.push_back(groups[prompt] ? groups[prompt]->find(part(batch.tokens, batch.rowSpan(row))) : std::nullopt);
    if (places.back()) keptTokens[prompt] += batch.rowSpan(row).length;
    if (!places.back()) isSplit[prompt] = true;
  }
  // A split group takes its prompt backward twice, and a backward pass costs two forward ones.
  for (int64_t row = 0; row < batch.rows(); ++row) {
    const int64_t prompt = batch.promptOfRow[row];
    if (isSplit[prompt] && (wholeGroups || keptTokens[prompt] < 2 * batch.promptSpan(prompt).length))
      places[row].reset();
  }
  return places;
}

std::vector<Piece> cutIntoPieces(const Batch& batch, int64_t tokenBudget, const Places& places) {
  std::vector<Piece> pieces;
  std::vector<std::array<int64_t, 2>> openPiece(batch.promptOffsets.size(), {-1, -1});
  for (int64_t row = 0; row < batch.rows(); ++row) {
    const int64_t length = inputLength(batch, row), prompt = batch.promptOfRow[row];
    if (length < 0) continue;
    const bool isKept = places[row].has_value();
    int64_t& open = openPiece[prompt][isKept];
    if (open < 0 || pieces[open].tokens + length > tokenBudget) {
      open = std::ssize(pieces);
      pieces.push_back({prompt, {}, batch.promptSpan(prompt).length, isKept});
    }
    pieces[open].rows.push_back(row);
    pieces[open].tokens += length;
  }
  return pieces;
}

/// Keys the tokens at `place`, each by all that came before it, and returns the last key. Sharing a prompt, or cutting
/// the batch another way, then changes no mask.
uint64_t addDropoutKeys(PackedTokens& tokens, Span place, uint64_t key) {
  for (int64_t token = place.start; token < place.end(); ++token) {
    key = absorb(key, tokens.ids[token]);
    tokens.dropoutKeys.push_back(key >> 32);
  }
  return key;
}

void appendPiece(Pass& pass, const Batch& batch, const Piece& piece, const Places& places,
                 std::optional<uint64_t> dropoutSeed) {
  const auto recallFrom = [&](int64_t firstSlot, int64_t count) {
    for (int64_t i = 0; i < count; ++i) pass.tokens.keptSlots.push_back(firstSlot + i);
  };
  const Span prompt = pass.tokens.append(batch.prompt(piece.prompt));
  const int64_t nextPosition = batch.prompt(piece.prompt).nextPosition();
  if (piece.isKept) recallFrom(places[piece.rows.front()]->prompt, prompt.length);
  const uint64_t promptKey = dropoutSeed ? addDropoutKeys(pass.tokens, prompt, absorb(0, *dropoutSeed)) : 0;
  pass.tokens.layout.push_back({{}, {{prompt, prompt}}});
  AttentionGroup group{prompt, {}};
  for (const int64_t row : piece.rows) {
    const int64_t first = batch.offsets[row];
    const Span inputs = pass.tokens.append(part(batch.tokens, {first, inputLength(batch, row)}), nextPosition);
    if (piece.isKept) recallFrom(places[row]->row, inputs.length);
    if (dropoutSeed) addDropoutKeys(pass.tokens, inputs, promptKey);
    if (inputs.length > 0) group.members.push_back({inputs, inputs});
    for (int64_t i = 0; i <= inputs.length; ++i) {
      if (!batch.scored(first + i)) continue;
      pass.tokens.outputs.push_back(i == 0 ? prompt.end() - 1 : inputs.start + i - 1);
      pass.scoredTokens.push_back(first + i);
      pass.scoredRows.push_back(row);
    }
  }
  if (!group.members.empty()) pass.tokens.layout.push_back(std::move(group));
}

/// How many of the piece's first scored tokens all its rows predict from the same inputs.
int64_t positionsAlike(const Batch& batch, const Piece& piece) {
  const Span first = batch.rowSpan(piece.rows.front());
  int64_t length = first.length;
  for (const int64_t row : piece.rows) {
    const auto own = part(batch.tokens, batch.rowSpan(row));
    const int64_t shared = std::ranges::mismatch(own, part(batch.tokens, first)).in1 - own.begin();
    length = std::min({length, shared + 1, std::ssize(own)});
  }
  int64_t alike = 0;
  for (int64_t token = first.start; token < first.start + length; ++token) alike += batch.scored(token);
  return alike;
}

/// Reorders the outputs from `first` on, which are those of `piece`.
void orderByPosition(Pass& pass, int64_t first, const Batch& batch, const Piece& piece) {
  std::vector<int64_t> lengths;
  std::vector<std::array<int64_t, 4>> outputs;
  for (int64_t i = first; i < std::ssize(pass.scoredRows); ++i) {
    if (i == first || pass.scoredRows[i] != pass.scoredRows[i - 1]) lengths.push_back(0);
    outputs.push_back({lengths.back()++, pass.scoredRows[i], pass.scoredTokens[i], pass.tokens.outputs[i]});
  }
  std::ranges::sort(outputs);
  for (const auto& [position, row, token, output] : outputs) {
    pass.scoredRows[first] = row, pass.scoredTokens[first] = token, pass.tokens.outputs[first] = output;
    ++first;
  }
  pass.groups.emplace_back(lengths, positionsAlike(batch, piece));
}

}  // namespace

Prompt Batch::prompt(int64_t index) const {
  return {part(promptTokens, promptSpan(index)), visuals.empty() ? nullptr : visuals[index].get()};
}

void Batch::validate(const ModelSpec& spec) const {
  requireOffsets(promptOffsets, promptTokens.size());
  requireOffsets(offsets, tokens.size());
  requireTokenIds(promptTokens, spec);
  requireTokenIds(tokens, spec);
  require(std::ssize(offsets) == rows() + 1, "each row needs a prompt");
  require(mask.empty() || mask.size() == tokens.size(), "the mask needs one entry for each token");
  require(visuals.empty() || visuals.size() + 1 == promptOffsets.size(), "pictures need an entry for each prompt");
  for (size_t prompt = 0; prompt < visuals.size(); ++prompt) {
    if (visuals[prompt]) visuals[prompt]->validate(spec, promptSpan(prompt).length);
  }
  for (int64_t row = 0; row < rows(); ++row) {
    require(promptOfRow[row] >= 0 && promptOfRow[row] < std::ssize(promptOffsets) - 1, "a row names no prompt");
    const int64_t promptLength = promptSpan(promptOfRow[row]).length;
    require(promptLength > 0, "a prompt needs at least one token");
    require(promptLength + rowSpan(row).length <= spec.context, "prompt and completion do not fit the model's context");
  }
}

std::vector<Pass> planPasses(const Batch& batch, int64_t tokenBudget, KeptActivations* kept,
                             std::optional<uint64_t> dropoutSeed, bool wholeGroups) {
  const Places places = kept && !dropoutSeed ? findKept(batch, *kept, wholeGroups) : Places(batch.rows());
  std::vector<Piece> pieces = cutIntoPieces(batch, wholeGroups ? INT64_MAX : tokenBudget, places);
  std::ranges::stable_sort(pieces, std::greater(), [](const Piece& p) { return std::pair(p.isKept, p.tokens); });
  std::vector<Pass> passes;
  for (const Piece& piece : pieces) {
    KeptActivations* source = piece.isKept ? kept : nullptr;
    const auto room = std::ranges::find_if(passes, [&](const Pass& pass) {
      return pass.tokens.kept == source && std::ssize(pass.tokens.ids) + piece.tokens <= tokenBudget;
    });
    Pass& pass = room == passes.end() ? passes.emplace_back() : *room;
    pass.tokens.kept = source;
    const int64_t firstOutput = std::ssize(pass.scoredRows);
    appendPiece(pass, batch, piece, places, dropoutSeed);
    if (wholeGroups) orderByPosition(pass, firstOutput, batch, piece);
  }
  return passes;
}

}  // namespace cohort
