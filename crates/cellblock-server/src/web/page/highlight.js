// Syntax highlighting for Python's comments, strings, keywords and numbers.

import { createElement } from "./dom.js";

/** Longer code is not highlighted. */
const MAX_CODE_LENGTH = 20_000;

const KEYWORDS = `False None True and as assert async await break class continue def del elif else
  except finally for from global if import in is lambda nonlocal not or pass raise return try while
  with yield`;

const PATTERNS = {
  comment: /#.*/,
  string:
    /(?:\b[rbfRBF]{1,2})?(?:"""[^]*?(?:"""|$)|'''[^]*?(?:'''|$)|"(?:\\.|[^"\\\n])*"?|'(?:\\.|[^'\\\n])*'?)/,
  keyword: new RegExp(`\\b(?:${KEYWORDS.split(/\s+/).join("|")})\\b`),
  literal: /\b\d[\w.]*/,
};
const TOKEN_KINDS = [null, ...Object.keys(PATTERNS)];
const TOKEN_PATTERN = new RegExp(
  Object.values(PATTERNS)
    .map(({ source }) => `(${source})`)
    .join("|"),
);

export function highlightCode(code) {
  if (code.length > MAX_CODE_LENGTH) return [code];
  return code.split(TOKEN_PATTERN).map((part, index) => {
    const kind = TOKEN_KINDS[index % TOKEN_KINDS.length];
    return kind && part ? createElement(`span.${kind}`, {}, part) : part;
  });
}
