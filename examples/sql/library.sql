-- Makes databases/library/library.sqlite: sqlite3 databases/library/library.sqlite < library.sql
PRAGMA page_size = 512;
CREATE TABLE shelf (id INTEGER PRIMARY KEY, subject TEXT);
CREATE TABLE book (title TEXT, pages INTEGER, price REAL, shelf_id INTEGER);
INSERT INTO shelf VALUES (1, 'Nature'), (2, 'Cooking'), (3, 'Travel');
INSERT INTO book VALUES
  ('Rivers, Lakes and Seas', 400, 30, 1), ('Mosses', 120, 12.5, 1), ('Bread', 90, 9.9, 2),
  ('Soups of the North', 210, NULL, 2), ('Night Trains', 305, 18, 3), ('Small Islands', 150, 14, 3);
