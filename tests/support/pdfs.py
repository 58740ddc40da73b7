"""Small PDFs, written by hand so that no part of them comes from the library that reads them."""

import io

import PIL.Image

PICTURE = b"q 612 0 0 792 0 0 cm /Scan Do Q "
WHITE_BOX = b"1 g 0 0 612 792 re f "


def words(*lines):
    shown = b" ".join(b"(%b) Tj T*" % line.encode("cp1252") for line in lines)
    return b"BT /Font 11 Tf 13 TL 50 750 Td %b ET " % shown


def pdf(*pages, catalog=b"", page=b"", trailer=b""):
    """Each of `pages` is a content stream. The rest are further entries of those dictionaries."""
    jpeg = io.BytesIO()
    PIL.Image.linear_gradient("L").save(jpeg, "JPEG")
    image = b"/Subtype/Image/Width 256/Height 256/ColorSpace/DeviceGray/BitsPerComponent 8"
    kids = b" ".join(b"%d 0 R" % (5 + 2 * index) for index in range(len(pages)))
    objects = [
        b"<</Type/Catalog/Pages 2 0 R%b>>" % catalog,
        b"<</Type/Pages/Kids[%b]/Count %d>>" % (kids, len(pages)),
        b"<</Type/Font/Subtype/Type1/BaseFont/Helvetica/Encoding/WinAnsiEncoding>>",
        _stream(jpeg.getvalue(), image + b"/Filter/DCTDecode"),
    ]
    for content in pages:
        objects += [
            b"<</Type/Page/Parent 2 0 R/MediaBox[0 0 612 792]/Contents %d 0 R%b"
            b"/Resources<</Font<</Font 3 0 R>>/XObject<</Scan 4 0 R>>>>>>"
            % (len(objects) + 2, page),
            _stream(content),
        ]
    file, table = bytearray(b"%PDF-1.4\n"), b"0000000000 65535 f \n"
    for number, each in enumerate(objects, 1):
        table += b"%010d 00000 n \n" % len(file)
        file += b"%d 0 obj\n%b\nendobj\n" % (number, each)
    count = len(objects) + 1
    ending = b"xref\n0 %d\n%btrailer\n<</Size %d/Root 1 0 R%b>>\nstartxref\n%d\n%%%%EOF\n"
    return bytes(file + ending % (count, table, count, trailer, len(file)))


def _stream(data, entries=b""):
    return b"<</Length %d%b>>\nstream\n%b\nendstream" % (len(data), entries, data)
