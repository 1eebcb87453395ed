#include "native/loss/batch.h"

#include "native/model/token_ids.h"

namespace cohort {
namespace {

/// Rows of one prompt that go into the same pass.
struct Piece {
  int64_t prompt;
  std::vector<int64_t> rows;
  int64_t tokens;
};

/// How many of a row's tokens are inputs: those before its last scored one. -1 if none is scored.
int64_t inputLength(const Batch& batch, int64_t row) {
  const Span span = batch.rowSpan(row);
  int64_t last = span.length - 1;
  while (last >= 0 && !batch.scored(span.start + last)) --last;
  return last;
}

std::vector<Piece> cutIntoPieces(const Batch& batch, int64_t tokenBudget) {
  std::vector<Piece> pieces;
  std::vector<int64_t> openPiece(batch.promptOffsets.size(), -1);
  for (int64_t row = 0; row < batch.rows(); ++row) {
    const int64_t length = inputLength(batch, row), prompt = batch.promptOfRow[row];
    if (length < 0) continue;
    int64_t& open = openPiece[prompt];
    if (open < 0 || pieces[open].tokens + length > tokenBudget) {
      open = std::ssize(pieces);
      pieces.push_back({prompt, {}, batch.promptSpan(prompt).length});
    }
    pieces[open].rows.push_back(row);
    pieces[open].tokens += length;
  }
  return pieces;
}

void appendPiece(Pass& pass, const Batch& batch, const Piece& piece) {
  const Span source = batch.promptSpan(piece.prompt);
  const Span prompt = pass.tokens.append(std::span(batch.promptTokens).subspan(source.start, source.length), 0);
  pass.tokens.layout.push_back({{}, {{prompt, prompt}}});
  AttentionGroup group{prompt, {}};
  for (const int64_t row : piece.rows) {
    const int64_t first = batch.offsets[row];
    const Span inputs =
        pass.tokens.append(std::span(batch.tokens).subspan(first, inputLength(batch, row)), prompt.length);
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

}  // namespace

void Batch::validate(const ModelSpec& spec) const {
  requireOffsets(promptOffsets, promptTokens.size());
  requireOffsets(offsets, tokens.size());
  requireTokenIds(promptTokens, spec);
  requireTokenIds(tokens, spec);
  require(std::ssize(offsets) == rows() + 1, "each row needs a prompt");
  require(mask.empty() || mask.size() == tokens.size(), "the mask needs one entry for each token");
  for (int64_t row = 0; row < rows(); ++row) {
    require(promptOfRow[row] >= 0 && promptOfRow[row] < std::ssize(promptOffsets) - 1, "a row names no prompt");
    const int64_t promptLength = promptSpan(promptOfRow[row]).length;
    require(promptLength > 0, "a prompt needs at least one token");
    require(promptLength + rowSpan(row).length <= spec.context, "prompt and completion do not fit the model's context");
  }
}

std::vector<Pass> planPasses(const Batch& batch, int64_t tokenBudget) {
  std::vector<Piece> pieces = cutIntoPieces(batch, tokenBudget);
  std::ranges::stable_sort(pieces, std::greater(), &Piece::tokens);
  std::vector<Pass> passes;
  for (const Piece& piece : pieces) {
    const auto room = std::ranges::find_if(
        passes, [&](const Pass& pass) { return std::ssize(pass.tokens.ids) + piece.tokens <= tokenBudget; });
    appendPiece(room == passes.end() ? passes.emplace_back() : *room, batch, piece);
  }
  return passes;
}

}  // namespace cohort
