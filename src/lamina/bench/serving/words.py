"""Common English words. After a space, each is one token in the usual vocabularies."""

_TEXT = """
time year people way day man thing woman life child world school state family student group country problem hand part
place case week company system program question work government number night point home water room mother area money
story fact month lot right study book eye job word business issue side kind head house service friend father power hour
game line end member law car city community name team minute idea kid body information back parent face level office
door health person art war history party result change morning reason research girl moment air teacher force education
foot boy age policy music market sense nation plan college interest experience effect class control care field role
effort rate heart show leader light voice wife mind price report decision son view town road arm value building action
model season society tax director position player record paper space ground form event matter center table court oil
cost industry figure street image phone data picture practice piece land product doctor wall news test movie north love
support step baby computer type film tree source hair window fire future sound river stone bird fish garden bridge
good new first last long great little old big high small large next early young important public bad able late hard
make know take see come think look want give use find tell ask seem feel try leave call keep hold turn bring write
"""
WORDS = _TEXT.split()
