"""The bundled Noto Sans CJK fonts, and the well-known font names that they substitute for.

Every Python process in a session imports this module, so it imports only `os`.
"""

import os

_RUNTIME_DIRECTORY = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
REGULAR_PATH = os.path.join(_RUNTIME_DIRECTORY, "fonts", "NotoSansCJK-Regular.ttc")
BOLD_PATH = os.path.join(_RUNTIME_DIRECTORY, "fonts", "NotoSansCJK-Bold.ttc")

# Some glyphs differ between regions. Each font file has one face for each, in this order.
_REGIONS = ("JP", "KR", "SC", "TC", "HK")
DEFAULT_FACE_INDEX = _REGIONS.index("SC")

# Family names and file stems, in lower case and without spaces or punctuation.
_CJK_NAMES = {
    "JP": "meiryo meiryoui msgothic mspgothic msuigothic msmincho mspmincho yugothic yugothicui"
    " yugoth yumincho yumin ipag ipagp ipam ipamp ipagothic ipapgothic ipamincho ipapmincho ipaexg"
    " ipaexm ipaexgothic ipaexmincho takaogothic takaopgothic takaomincho takaopmincho hiraginosans"
    " hiraginokakugothicpro hiraginokakugothicpron hiraginomarugothicpro hiraginominchopro"
    " hiraginominchopron",
    "KR": "malgun malgungothic nanumgothic nanumgothiccoding nanumbarungothic nanummyeongjo"
    " nanumsquare applegothic applesdgothicneo gulim dotum batang",
    "SC": "simhei simsun nsimsun simkai simfang microsoftyahei microsoftyaheiui yahei msyh pingfang"
    " heiti stheiti songti stsong kaiti stkaiti fangsong stfangsong deng dengxian wqyzenhei"
    " wqymicrohei wenquanyizenhei wenquanyimicrohei hiraginosansgb arialuni arialunicode"
    " arialunicodems droidsansfallback droidsansfallbackfull notosanscjk notoserifcjk"
    " notosansmonocjk sourcehansans sourcehanserif sourcehansanscn sourcehanserifcn",
    "TC": "microsoftjhenghei microsoftjhengheiui msjh mingliu pmingliu dfkaisb kaiu"
    " taipeisanstcbeta",
}
# Families whose name may end in a region, as in "Noto Sans CJK JP" or "PingFang TC".
_REGIONAL_NAMES = (
    "notosans notoserif notosanscjk notoserifcjk notosansmonocjk sourcehansans sourcehanserif"
    " pingfang heiti songti kaiti"
)
# Noto Sans CJK has Latin glyphs too.
_LATIN_NAMES = (
    "arial calibri dejavusans dejavusansmono dejavuserif helvetica helveticaneue liberationmono"
    " liberationsans liberationserif segoeui times timesnewroman verdana"
)
_BOLD_SUFFIXES = "bold bolditalic boldoblique bd bi b"
_OTHER_SUFFIXES = "regular medium light italic oblique vf r m l i"


def get_face_index(name: str) -> int | None:
    """Returns the face for a well-known CJK family name or file stem, and None for any other."""
    name = _normalize_name(name)
    if name[-2:].upper() in _REGIONS and name[:-2] in _REGIONAL_NAMES.split():
        return _REGIONS.index(name[-2:].upper())
    regions = (region for region, names in _CJK_NAMES.items() if name in names.split())
    return next(map(_REGIONS.index, regions), None)


def is_well_known(name: str) -> bool:
    return get_face_index(name) is not None or _normalize_name(name) in _LATIN_NAMES.split()


def find_substitute(file: object) -> tuple[str, int] | None:
    """Returns the path and face index to use if `file` is a well-known font that does not exist."""
    if not isinstance(file, str | os.PathLike) or os.path.exists(file):
        return None
    basename = os.fsdecode(file).replace("\\", "/").rpartition("/")[2]
    stem = _normalize_name(os.path.splitext(basename)[0])
    for suffix in ("", *_OTHER_SUFFIXES.split(), *_BOLD_SUFFIXES.split()):
        if is_well_known(name := stem.removesuffix(suffix)):
            path = BOLD_PATH if suffix in _BOLD_SUFFIXES.split() else REGULAR_PATH
            face_index = get_face_index(name)
            return path, DEFAULT_FACE_INDEX if face_index is None else face_index
    return None


def is_cjk(character: str) -> bool:
    code = ord(character)
    return 0x2E80 <= code < 0xD800 or 0xF900 <= code < 0xFFF0 or 0x20000 <= code < 0x40000


def _normalize_name(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))
